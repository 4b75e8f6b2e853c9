"""Writes the results of a run into the manual: its tier's table in performance.md, and its chart."""

import argparse
import json
import re
from collections import Counter
from pathlib import Path

from benchmarks.chart import chart_of
from benchmarks.measure import OURS
from benchmarks.report import duration, figure, summary_of

DOCS = Path(__file__).parent.parent / "docs"
FIELDS = {"tier", "adapter", "small", "python", "versions", "rows"}
RATES = {"gflop_per_s": "GFLOP/s", "gb_per_s": "GB/s"}
OFF_THE_DEVICE = {"transfer"}
"""The bus bounds these rows, so the limit of the memory says nothing about them."""
HEADING = [
    "| Row | Work | Treadle | Best peer | Ratio | Target | Rate | Of the limit | Also |",
    "|---|---|--:|---|--:|---|--:|--:|---|",
]


def best_peer(record: dict) -> dict | None:
    peers = (side for side in record["sides"] if side.get("in_ratio"))
    return min(peers, key=lambda side: side["seconds"], default=None)


def typical(runs: list[dict]) -> dict:
    """Each line from the run in which its ratio is the median, or the lower of the middle two."""
    lines: dict[tuple[str, str], list[dict]] = {}
    for record in (record for run in runs for record in run["rows"]):
        lines.setdefault((record["row"], record["work"]), []).append(record)
    ranked = (sorted(each, key=lambda record: record["ratio"] or 0) for each in lines.values())
    return runs[0] | {
        "rows": [each[(len(each) - 1) // 2] for each in ranked],
        "versions": {name: version for run in runs for name, version in run["versions"].items()},
    }


def best_rates(run: dict) -> dict[str, float]:
    sides = [side for record in run["rows"] for side in record["sides"]]
    return {rate: max((side.get(rate) or 0 for side in sides), default=0) for rate in RATES}


def _time(side: dict) -> str:
    return f"{duration(side['seconds'])} ±{side['spread']:.1%}" if "seconds" in side else "failed"


def _line(record: dict, limits: dict[str, float]) -> str:
    ours, *others = record["sides"]
    peer = best_peer(record)
    rate = next((rate for rate in RATES if ours.get(rate)), None)
    cells = [
        f"`{record['row']}`",
        record["work"].replace("*", r"\*"),
        _time(ours),
        f"{peer['name']}, {_time(peer)}" if peer else "",
        f"{record['ratio']:.2f}" if record["ratio"] else "",
        (record["target"] or "") + (", **missed**" if record["met"] is False else ""),
        f"{figure(ours[rate])} {RATES[rate]}" if rate else "",
        f"{ours[rate] / limits[rate]:.0%}" if rate and record["row"] not in OFF_THE_DEVICE else "",
        "; ".join(
            f"{side['name']} {duration(side['seconds'])}"
            for side in others
            if side is not peer and "seconds" in side
        ),
    ]
    return "| " + " | ".join(cells) + " |"


def table_of(run: dict, limits: dict[str, float]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    limit = " and ".join(f"{figure(limits[rate])} {RATES[rate]}" for rate in RATES if limits[rate])
    lines = [_line(record, limits) for record in run["rows"]]
    return "\n".join([*HEADING, *lines, "", f"Limits: {limit}. Python {run['python']}, {versions}."])


def corpus_table_of(records: list[dict], versions: dict[str, str]) -> str:
    lines = ["| Program | Treadle | Best peer | Ratio |", "|---|--:|---|--:|"]
    for record in sorted(records, key=lambda record: record["ratio"] or 0):
        peer, ratio = best_peer(record), f"{record['ratio']:.2f}" if record["ratio"] else ""
        cells = [
            f"`{record['work']}`",
            _time(record["sides"][0]),
            f"{peer['name']}, {_time(peer)}" if peer else "",
        ]
        lines.append(f"| {' | '.join(cells)} | {ratio}{', **missed**' * (record['met'] is False)} |")
    used = ", ".join(f"{name} {version}" for name, version in versions.items())
    return "\n".join([summary_of(records), "", *lines, "", f"With {used}."])


def bars_of(run: dict) -> list[tuple[str, float]]:
    """Every line in which the peer is another library."""
    lines = [(record, best_peer(record)) for record in run["rows"] if record["ratio"]]
    works = {(record["row"], record["work"]) for record, _ in lines}
    counts = Counter(row for row, _ in works)
    bars = []
    for record, peer in lines:
        work = f" ({record['work']})" if counts[record["row"]] > 1 else ""
        if not peer["name"].startswith(OURS):
            bars.append((f"{record['row']}{work}, against {peer['name']}", record["ratio"]))
    return bars


def read_run(file: Path) -> dict:
    try:
        run = json.loads(file.read_text(encoding="utf-8"))
    except ValueError:
        run = None
    if not isinstance(run, dict) or not run.keys() >= FIELDS:
        raise ValueError(f"{file} is not a run; make one with python -m benchmarks --json")
    if run["small"]:
        raise ValueError(f"{file} used small sizes; run the benchmarks on real hardware, without --small")
    return run


def publish(files: list[Path], docs: Path, given_limits: dict[str, float | None], name: str | None) -> None:
    runs = list(map(read_run, files))
    if len({(run["tier"], run["adapter"]) for run in runs}) > 1:
        raise ValueError("the runs differ in their tier or their adapter; give those of one table")
    if any(limit is not None and not limit > 0 for limit in given_limits.values()):
        raise ValueError("a limit must be above 0")
    run = typical(runs)
    limits = {rate: given_limits[rate] or best for rate, best in best_rates(run).items()}

    page, tier = docs / "performance.md", name or run["tier"]
    corpus = [record for record in run["rows"] if record.get("mean_target")]
    run = run | {"rows": [record for record in run["rows"] if record not in corpus]}
    text = page.read_text(encoding="utf-8")
    if corpus:
        text = _replaced(page, text, f"{tier} corpus", corpus_table_of(corpus, run["versions"]))
    if run["rows"] or not corpus:
        text = _replaced(page, text, tier, table_of(run, limits))
        title = f"{run['adapter']}: the peer's time over Treadle's"
        (docs / f"speed-{tier}.svg").write_text(chart_of(title, bars_of(run)), encoding="utf-8")
    page.write_text(text, encoding="utf-8")


def _replaced(page: Path, text: str, name: str, table: str) -> str:
    start, end = f"<!-- {name} table -->", f"<!-- end of {name} table -->"
    before, _, rest = text.partition(start)
    old, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"{page} has no place for this tier; add the lines {start} and {end}")
    had, has = (set(re.findall(r"^\| `(.*?)`", each, re.MULTILINE)) for each in (old, table))
    if lost := had - has:
        raise ValueError(f"the run lacks {', '.join(sorted(lost))}; run every row, or cut those from {page}")
    return f"{before}{start}\n\n{table}\n\n{end}{after}"


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="files that python -m benchmarks --json wrote")
    default = "default: the best rate of any side in the run"
    parser.add_argument("--gb-per-s", type=float, help=f"the limit of the memory; {default}")
    parser.add_argument("--gflop-per-s", type=float, help=f"the limit of f32 arithmetic; {default}")
    parser.add_argument("--docs", type=Path, default=DOCS, help="the folder of performance.md")
    parser.add_argument("--table", metavar="NAME", help="the table to rewrite; default: that of the tier")
    options = parser.parse_args(argv)
    try:
        publish(
            options.results, options.docs, {rate: getattr(options, rate) for rate in RATES}, options.table
        )
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
