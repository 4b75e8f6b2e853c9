"""The examples, run as a user runs them."""

import numpy as np
import photo
import pytest
from PIL import ExifTags, Image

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


GREY = np.arange(240, dtype=np.uint8).reshape(12, 20)
ROTATED = Image.Exif()
ROTATED[ExifTags.Base.Orientation] = 6
SAVED = {
    "grey.png": (Image.fromarray(GREY), {}),
    "palette.gif": (Image.fromarray(GREY).convert("P"), {}),
    "opaque.png": (Image.fromarray(GREY).convert("RGBA"), {}),
    "cmyk.tif": (Image.fromarray(GREY).convert("CMYK"), {}),
    "rotated.png": (Image.fromarray(np.rot90(GREY)), {"exif": ROTATED}),
    "rotated.tif": (Image.fromarray(np.rot90(GREY)), {"exif": ROTATED}),
    "16 bits.png": (Image.fromarray(GREY * np.uint16(257)), {}),
    "16 bits.pgm": (Image.fromarray(GREY * np.int32(257)), {}),
    "big-endian.tif": (Image.fromarray((GREY * np.uint16(257)).astype(">u2")), {}),
    "32 bits.tif": (Image.fromarray(np.int32(GREY)), {}),
    "floats to 1.tif": (Image.fromarray(GREY / np.float32(255)), {}),
    "floats to 255.tif": (Image.fromarray(np.float32(GREY)), {}),
    "ink.png": (Image.fromarray(np.dstack([0 * GREY] * 3 + [255 - GREY])), {}),
    "chalk.png": (Image.fromarray(np.dstack([0 * GREY + 255, GREY])), {}),
}


@pytest.mark.parametrize("name", SAVED)
def test_the_photo_demo_reads_any_kind_of_picture(name, tmp_path):
    picture, options = SAVED[name]
    picture.save(tmp_path / name, **options)
    np.testing.assert_array_equal(photo.load(tmp_path / name), np.dstack([GREY] * 3))


@pytest.mark.parametrize("mode", ["P", "L", "RGB"])
def test_a_transparent_colour_is_paper(mode, tmp_path):
    black = (0, 0, 0) if mode == "RGB" else 0
    Image.fromarray(GREY).convert(mode).save(tmp_path / "a.png", transparency=black)
    np.testing.assert_array_equal(photo.load(tmp_path / "a.png")[..., 0], np.where(GREY, GREY, 255))


@pytest.mark.parametrize("hole", [None, np.nan, np.inf, -9999, 3e38])
@pytest.mark.parametrize(("gain", "offset"), [(1e-6, 0), (0.01, 0), (0.1, -20), (1, 30000), (1e6, 0)])
def test_measurements_in_any_unit_fill_the_tones(gain, offset, hole, tmp_path):
    values = np.float32(GREY) * gain + offset
    values[0, :3] = values[0, :3] if hole is None else hole
    Image.fromarray(values).save(tmp_path / "a.tif")
    tones = photo.load(tmp_path / "a.tif")[1:, :, 0]
    assert np.abs(tones - GREY[1:] * (255 / 239)).max() < 8


def test_a_thin_drawing_survives_every_stage(compute_tier):
    pixels = np.full((40, 40, 3), 255, np.uint8)
    pixels[20] = 0
    levelled, blurred, drawn = map(np.asarray, photo.with_treadle(pixels))
    np.testing.assert_array_equal(levelled, pixels.transpose(2, 0, 1) / 255)
    assert len(np.unique(blurred)) > 4 and len(np.unique(drawn)) > 4
    np.testing.assert_array_equal(drawn, photo.with_numpy(pixels)[2])


def test_the_embedding_example_pads_and_truncates_with_the_installed_tokenizers(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    import embed

    made = tokenizers.Tokenizer(tokenizers.models.WordPiece({"[PAD]": 0, "[UNK]": 1, "a": 2, "b": 3}))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made.save(str(tmp_path / "tokenizer.json"))
    short, long = embed.tokenizer_in(tmp_path, 20).encode_batch(["a b", "b " * 50])
    assert (short.ids, short.attention_mask) == ([2, 3] + [0] * 30, [1, 1] + [0] * 30)
    assert long.ids == [3] * 20 + [0] * 12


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
