"""What a released Treadle computed and saved stays as it was. The cases are in tests/released."""

import pytest

from tests.conftest import require
from tests.released import CASES, frozen, outcome, saved
from tests.released.survey import TAGS, Survey

FROZEN = frozen()


def takers(name):
    """CUDA takes all that WebGPU does, though another tier makes its draws."""
    tiers = FROZEN[name]["tiers"]
    return [*tiers, *["cuda"] * ("webgpu" in tiers)]


@pytest.mark.parametrize(("name", "taker"), [(name, tier) for name in FROZEN for tier in takers(name)])
def test_the_same_bits(name, taker):
    """A tier that took the case must still take it, so a `TierError` fails, from WebGL2 too."""
    require(taker)
    assert outcome(name, taker) == FROZEN[name]["bits"]


def test_every_case_and_every_file_is_frozen():
    assert list(FROZEN) == list(CASES)
    assert {path.stem for path in saved.FOLDER.iterdir()} == set(saved.cases)


def test_the_files_use_all_of_the_format():
    used = set().union(*(Survey(path.read_bytes()).features for path in saved.FOLDER.iterdir()))
    tags = {(table, name) for table, names in TAGS.items() for name in names.split()}
    forms = {("forms", tiers) for tiers in ("any", "cpu", "webgpu", "cpu webgpu")}
    states = {(field, not state) for field, state in used if isinstance(state, bool)}
    assert (tags | forms | states) - used == set()
