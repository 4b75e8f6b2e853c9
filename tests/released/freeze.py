"""Records what a released commit gives: `python -m tests.released.freeze COMMIT [CASE ...]`.

It runs the named cases, or else those that `bits.json` lacks, with that commit's `src`, on all three tiers.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import treadle as td
from tests.processes import ROOT
from tests.released import BITS, CASES, frozen, outcome, saved


def _on_each_tier(name):
    outcomes = {}
    for adapter in td.adapters():
        assert adapter.available, f"freezing needs every tier, but {adapter}"
        start = time.process_time()
        try:
            outcomes[adapter.tier] = outcome(name, adapter.tier)
        except td.TierError:
            continue
        except TypeError as error:
            # This is how the CPU tier and WebGL2 together decline an entry.
            if "barrier" not in str(error):
                raise
        print(f"{name}-{adapter.tier} {time.process_time() - start:.1f} s", flush=True)
    assert outcomes, f"no tier takes {name}"
    first, *others = outcomes.values()
    assert all(other == first for other in others), f"the tiers disagree on {name}: {outcomes}"
    return sorted(outcomes), first


def record(commit, names):
    """Runs in the process that has imported the released Treadle."""
    warnings.simplefilter("ignore", td.SequentialWarning)
    known = frozen()
    for name in names or [name for name in CASES if name not in known]:
        group, _, file = name.partition(".")
        if group == "saved":
            with td.using(prefer=["cpu"]):
                saved.SOURCES[file]().save(saved.FOLDER / f"{file}.trdl")
        tiers, bits = _on_each_tier(name)
        known[name] = {"commit": commit, "tiers": tiers, "bits": bits}
        lines = (f"{json.dumps(key)}: {json.dumps(known[key])}" for key in CASES if key in known)
        BITS.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def main(commit, *names):
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "release.zip")
        subprocess.run(["git", "archive", "-o", archive, commit, "src"], cwd=ROOT, check=True)
        subprocess.run([sys.executable, "-m", "zipfile", "-e", archive, folder], check=True)
        script = (
            f"import sys; sys.path.insert(0, {str(Path(folder, 'src'))!r}); "
            f"from tests.released.freeze import record; record({commit!r}, {names!r})"
        )
        environment = os.environ | {"TREADLE_CACHE_DIR": str(Path(folder, "cache"))}
        return subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
