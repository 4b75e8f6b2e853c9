"""Deals seeds out to workers, shrinks and saves what fails, and keeps the counts for the report."""

import contextlib
import itertools
import math
import random
import textwrap
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from .shrinking import shrink
from .workers import Worker

_SHRUNK_PER_SYMPTOM = 3
"""One fault is usually found many times over, and shrinking them all would leave no time to look further."""

_FOOTER = """

if __name__ == "__main__":
    with td.using(prefer={prefer!r}):
        for name in [name for name in globals() if name.startswith("trial")]:
            print(name, globals()[name]())
"""


@dataclass
class Campaign:
    """It ends after `seconds` or after `programs`, whichever comes first."""

    families: dict
    tiers: list[str]
    folder: Path
    seed: int = 0
    seconds: float = math.inf
    programs: float = math.inf
    jobs: int = 1
    timeout: float = 120
    shrink_seconds: float = 60

    def __post_init__(self):
        self.counts = defaultdict(Counter)
        """For each family: its programs, how many ran on each tier, its faults and its CPU seconds."""
        self.covers, self.discards, self.symptoms = Counter(), Counter(), Counter()
        self.reproducers = []
        self._seeds = itertools.count(self.seed)
        self._begun = 0
        self._lock = threading.Lock()

    def run(self):
        self._deadline = time.monotonic() + self.seconds
        with ThreadPoolExecutor(self.jobs) as threads:
            try:
                for job in [threads.submit(self._work) for _ in range(self.jobs)]:
                    job.result()
            finally:
                self._deadline, self.shrink_seconds = 0, 0

    def _next_seed(self):
        with self._lock:
            if self._begun >= self.programs or time.monotonic() >= self._deadline:
                return None
            self._begun += 1
            return next(self._seeds)

    def _work(self):
        weights = [family.weight for family in self.families.values()]
        with contextlib.closing(Worker()) as worker:
            while (seed := self._next_seed()) is not None:
                (name,) = random.Random(seed).choices(list(self.families), weights)
                case = self.families[name].case(seed)
                result = worker.run(self.families[name].check, case.source, self.tiers, self.timeout)
                self._count(name, case, result)
                if result.fault:
                    self._save(worker, name, seed, case.source, result.fault)

    def _count(self, name, case, result):
        with self._lock:
            self.counts[name]["seconds"] += result.cpu_seconds
            if result.discarded:
                self.discards[result.discarded] += 1
                self._begun -= 1
                return
            self.counts[name].update(["programs", *result.tiers, *["faults"] * bool(result.fault)])
            self.covers.update(case.covers | result.covers)
            if result.fault:
                self.symptoms[name, result.fault.symptom] += 1

    def _save(self, worker, name, seed, source, fault):
        def still_fails(candidate):
            nonlocal fault
            if not self.shrink_seconds:
                return False
            found = worker.run(self.families[name].check, candidate, tiers, self.timeout).fault
            if found and (found.tier, found.symptom) == (fault.tier, fault.symptom):
                fault = found
                return True
            return False

        tiers = [fault.tier] if fault.tier else self.tiers
        if self.symptoms[name, fault.symptom] <= _SHRUNK_PER_SYMPTOM:
            source = shrink(source, still_fails, self.shrink_seconds)
        replay = f"make fuzz ARGS='--families {name} --seed {seed} --programs 1'"
        note = textwrap.indent(f"{fault}\nTo find it again: {replay}", "# ", lambda line: True)
        path = self.folder / f"{name}-{seed}.py"
        self.folder.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{source}{_FOOTER.format(prefer=tiers)}\n{note}\n", encoding="utf-8")
        self.reproducers.append(path)
        print(f"{path}: {str(fault).splitlines()[0]}", flush=True)

    def report(self):
        columns = ["programs", *self.tiers, "faults"]
        rows = {**dict(sorted(self.counts.items())), "all": sum(self.counts.values(), Counter())}
        lines = [" " * 12 + "".join(f"{column:>12}" for column in columns) + "  CPU seconds each"]
        for name, row in rows.items():
            each = row["seconds"] / max(row["programs"], 1)
            lines.append(f"{name:12}" + "".join(f"{row[column]:12}" for column in columns) + f"{each:18.2f}")
        symptoms = {f"{name}: {symptom}": count for (name, symptom), count in self.symptoms.items()}
        for title, counts in {"Covered": self.covers, "Discarded": self.discards, "Faults": symptoms}.items():
            if counts:
                lines += ["", f"{title}:", *(f"{n:8}  {what}" for what, n in sorted(counts.items()))]
        total = rows["all"]
        ran = ", ".join(f"{total[tier]} on {tier}" for tier in self.tiers)
        return "\n".join(
            [*lines, "", f"{total['programs']} programs ({ran}), {total['faults']} with faults."]
        )
