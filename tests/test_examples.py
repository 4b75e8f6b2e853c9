"""The examples, run as a user runs them."""

import numpy as np
import photo
import pytest
from PIL import Image

from tests.processes import ROOT, run_python

PHOTO = ROOT / "examples" / "photo.py"


def test_the_photo_demo_checks_itself_and_writes_a_picture(compute_tier, tmp_path):
    printed = run_python("-W", "error::UserWarning", PHOTO, cwd=tmp_path, TREADLE_PREFER=compute_tier).stdout
    assert f"{compute_tier}: " in printed
    assert "bit for bit" in printed
    with Image.open(tmp_path / "treadle-photo.png") as sheet:
        assert sheet.size == (1280, 854)
        assert np.asarray(sheet)[427:, 640:].std() > 30


@pytest.mark.parametrize("size", [(1, 1), (2, 37), (61, 3)])
@pytest.mark.parametrize("tones", [1, 256])
def test_the_photo_kernels_take_tiny_and_flat_pictures(compute_tier, size, tones):
    pixels = np.random.default_rng(0).integers(tones, size=(*size, 3), dtype=np.uint8)
    for ours, theirs in zip(photo.with_treadle(pixels), photo.with_numpy(pixels), strict=True):
        np.testing.assert_array_equal(np.asarray(ours), theirs, strict=True)


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "I;16"])
def test_the_photo_demo_reads_any_kind_of_picture(mode, tmp_path):
    grey = np.arange(240, dtype=np.uint8).reshape(12, 20)
    picture = (
        Image.fromarray(grey * np.uint16(257)) if mode == "I;16" else Image.fromarray(grey).convert(mode)
    )
    picture.save(tmp_path / "a.png")
    np.testing.assert_array_equal(photo.load(tmp_path / "a.png"), np.dstack([grey] * 3))


def test_the_photo_demo_explains_a_file_that_is_no_picture(tmp_path):
    (tmp_path / "notes.jpg").write_text("not a picture")
    complaint = run_python(PHOTO, "notes.jpg", cwd=tmp_path, status=1).stderr
    assert complaint.startswith("Cannot read notes.jpg")


def test_the_photo_demo_never_replaces_its_input(tmp_path):
    assert "would replace" in run_python(PHOTO, "a.png", "-o", "a.png", cwd=tmp_path, status=2).stderr


def test_the_nbody_example_checks_itself(compute_tier):
    options = ("--bodies", 300, "--steps", 2)
    printed = run_python(ROOT / "examples" / "nbody.py", *options, TREADLE_PREFER=compute_tier).stdout
    assert f"300 bodies on {compute_tier}" in printed
