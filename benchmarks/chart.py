"""Ratios as bars in SVG. The axis is logarithmic, so that twice and half as fast look equally far from 1."""

import math
from xml.sax.saxutils import escape

PLOT, MARGIN, LETTER = 360, 50, 6.4
TOP, STEP, BAR = 54, 18, 12
FASTER, SLOWER, INK = "#1a7f64", "#c2571a", "#24292f"


def _text(x: float, y: float, words: str, anchor: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def chart_of(title: str, bars: list[tuple[str, float]]) -> str:
    powers = [math.log2(ratio) for _, ratio in bars]
    low, high = math.floor(min([-1, *powers])), math.ceil(max([1, *powers]))
    bottom = TOP + STEP * len(bars)
    labels = 20 + round(LETTER * max((len(label) for label, _ in bars), default=0))

    def x_of(power: float) -> float:
        return labels + PLOT * (power - low) / (high - low)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{labels + PLOT + MARGIN}" height="{bottom + 10}"'
        f' font-family="sans-serif" font-size="12" fill="{INK}">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="20" font-size="14" font-weight="bold">{escape(title)}</text>',
    ]
    for power in range(low, high + 1):
        colour = "#d8dee4" if power else INK
        parts.append(f'<path d="M{x_of(power):.0f} {TOP - 4}V{bottom}" stroke="{colour}"/>')
        parts.append(
            _text(x_of(power), TOP - 10, f"{2**power}" if power >= 0 else f"1/{2**-power}", "middle")
        )
    for place, (label, ratio) in enumerate(sorted(bars, key=lambda bar: -bar[1])):
        left, right = sorted([x_of(0), x_of(math.log2(ratio))])
        y, colour = TOP + STEP * place, FASTER if ratio >= 1 else SLOWER
        parts.append(
            f'<rect x="{left:.0f}" y="{y}" width="{right - left:.0f}" height="{BAR}" fill="{colour}"/>'
        )
        parts.append(_text(labels - 8, y + BAR - 2, label, "end"))
        parts.append(_text(right + 5, y + BAR - 2, f"{ratio:.2f}", "start"))
    return "\n".join([*parts, "</svg>", ""])
