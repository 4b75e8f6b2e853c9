"""What `make test-arm64` and `make test-windows` install and run."""

import pytest

from tests.conftest import sampled
from tests.processes import ROOT, run_python

PORTS = ROOT / "tools" / "ports"


def test_the_last_line_that_matches_gives_a_tests_chance(tmp_path):
    (file := tmp_path / "sample.txt").write_text("# All\n20 tests/\n\n100 tests/a/  # Why\n0 tests/a/b.py\n")
    starts = "tests/", "tests/a/", "tests/a/b.py::", "other/"
    is_chosen = sampled(file)
    counts = [sum(is_chosen(f"{start}test[{n}]") for n in range(1000)) for start in starts]
    assert counts == [pytest.approx(200, abs=40), 1000, 0, 0]


@pytest.mark.parametrize("port", ["arm64", "windows"])
def test_a_sample_names_files_that_exist_and_has_the_released_bits(port):
    lines = (PORTS / f"{port}.txt").read_text("utf-8").splitlines()
    paths = [line.split()[1].partition("::")[0] for line in lines if line[:1].isdigit()]
    assert [path for path in paths if not (ROOT / path).exists()] == []
    assert all(
        map(sampled(PORTS / f"{port}.txt"), (f"tests/released/test_released.py::{n}" for n in range(999)))
    )


def test_the_requirements_follow_extras_and_markers(tmp_path):
    run_python(PORTS / "requirements.py", file := tmp_path / "requirements.txt")
    text = file.read_text("utf-8")
    assert all(name in text for name in ("llvmlite", "pytest", "scipy"))
    assert ";" not in text and "treadle" not in text
