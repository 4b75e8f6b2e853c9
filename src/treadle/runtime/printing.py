"""Writes out the log of what a call has printed. `frontend/printing.py` describes its records."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import numpy as np

from treadle.frontend.interface import LOG_WORDS, Print
from treadle.runtime.storage import Storage


def write_out(log: Storage, prints: Sequence[Print], name: str) -> None:
    words = np.empty(LOG_WORDS, np.uint32)
    log.read_into(words.view(np.uint8))
    lines, at = [], 1
    while at < LOG_WORDS and words[at]:
        text, loops, time = prints[words[at] - 1]
        key: list[int] = []
        for start, axes in loops:
            key += [start, *words[at + 1 : at + 1 + axes].tolist()]
            at += axes
        lines.append(([*key, time - 0.5], text.text(text.packing.unpack_from(words.data, 4 * at + 4))))
        at += 1 + text.packing.size // 4
    sys.stdout.write("".join(line for _, line in sorted(lines, key=lambda line: line[0])))
    if at <= words[0]:
        print(
            f"`{name}` printed more than the {4 * LOG_WORDS >> 20} MiB that a call may; the rest is lost.",
            file=sys.stderr,
        )
