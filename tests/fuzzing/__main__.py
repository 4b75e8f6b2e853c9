"""Generates kernels and programs, compares them with plain Python on every tier, and shrinks what fails."""

import argparse
import contextlib
import math
import os
import secrets
import sys
from pathlib import Path

from .campaign import Campaign
from .comparison import available_tiers
from .families import FAMILIES


def _positive(kind):
    def positive(text):
        if not kind(text) > 0:
            raise argparse.ArgumentTypeError(f"{text} is not above zero")
        return kind(text)

    return positive


def main(arguments=None):
    tiers = available_tiers()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser = argparse.ArgumentParser(prog="python -m tests.fuzzing", description=__doc__)
    add = parser.add_argument
    add(
        "--seconds", type=_positive(float), help="how long to run (default: 60, or until --programs have run)"
    )
    add("--programs", type=_positive(int), help="how many programs to run")
    add("--seed", type=int, help="the first program's seed; each next one adds 1 (default: a random one)")
    add("--jobs", type=_positive(int), default=cores, help="how many processes (default: one for each core)")
    add(
        "--tiers",
        nargs="+",
        choices=[*tiers, "interpreter"],
        default=tiers,
        help="(default: all but the last)",
    )
    add("--families", nargs="+", choices=list(FAMILIES), default=list(FAMILIES), help="(default: all)")
    add("--out", type=Path, default=Path("build/fuzz"), help="the folder for reproducers (%(default)s)")
    add("--timeout", type=_positive(float), default=120, help="seconds until a program counts as hung (120)")
    add("--shrink-seconds", type=float, default=60, help="the most time spent on shrinking one fault (60)")
    add("--show", action="store_true", help="print each family's program for --seed, and run nothing")
    options = parser.parse_args(arguments)
    seed = secrets.randbelow(10**12) if options.seed is None else options.seed
    families = {name: FAMILIES[name] for name in options.families}
    if options.show:
        print(*(family.case(seed).source for family in families.values()), sep="\n")
        return 0
    campaign = Campaign(
        families,
        options.tiers,
        options.out,
        seed=seed,
        seconds=options.seconds or (math.inf if options.programs else 60),
        programs=options.programs or math.inf,
        jobs=options.jobs,
        timeout=options.timeout,
        shrink_seconds=options.shrink_seconds,
    )
    print(f"Fuzzing {', '.join(options.tiers)} from seed {seed}, with --jobs {options.jobs}.", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        campaign.run()
    print(campaign.report())
    return 1 if campaign.reproducers else 0


if __name__ == "__main__":
    sys.exit(main())
