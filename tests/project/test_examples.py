"""The examples, run as a user runs them."""

import inspect
import re

import numpy as np
import photo
import pytest
from PIL import ExifTags, Image
from reading import read_photo, read_points

from tests.processes import ROOT, run_python
from tests.project.test_all_examples import run_here

PHOTO = ROOT / "examples" / "photo.py"


def test_the_photo_demo_checks_itself_and_writes_a_picture(cpu, tmp_path):
    printed = run_python("-W", "error::UserWarning", PHOTO, cwd=tmp_path, TREADLE_PREFER="cpu").stdout
    assert inspect.getsource(photo.sketch.py_func) in printed and "bit for bit" in printed
    assert len(re.findall(r"^(NumPy|Treadle) +[\d,.]+ ms +[\d,.]+ ms", printed, re.MULTILINE)) == 2
    assert "cpu" not in printed
    with Image.open(tmp_path / "treadle-photo.png") as sheet:
        assert sheet.width > 2 * 640 and sheet.height > 2 * 427
        assert np.asarray(sheet)[-427:, -640:].std() > 30


@pytest.mark.parametrize("size", [(1, 1), (2, 37), (61, 3), (150, 200)])
@pytest.mark.parametrize("tones", [1, 256])
def test_the_sketch_of_any_picture_is_numpys(compute_tier, size, tones):
    pixels = np.random.default_rng(0).integers(tones, size=(*size, 3), dtype=np.uint8)
    for ours, theirs in zip(photo.sketch(pixels), photo.sketch.py_func(pixels), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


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
    np.testing.assert_array_equal(read_photo(tmp_path / name), np.dstack([GREY] * 3))


@pytest.mark.parametrize("mode", ["P", "L", "RGB"])
def test_a_transparent_colour_is_paper(mode, tmp_path):
    black = (0, 0, 0) if mode == "RGB" else 0
    Image.fromarray(GREY).convert(mode).save(tmp_path / "a.png", transparency=black)
    np.testing.assert_array_equal(read_photo(tmp_path / "a.png")[..., 0], np.where(GREY, GREY, 255))


@pytest.mark.parametrize("hole", [None, np.nan, np.inf, -9999, 3e38])
@pytest.mark.parametrize(("gain", "offset"), [(1e-6, 0), (0.01, 0), (0.1, -20), (1, 30000), (1e6, 0)])
def test_measurements_in_any_unit_fill_the_tones(gain, offset, hole, tmp_path):
    values = np.float32(GREY) * gain + offset
    values[0, :3] = values[0, :3] if hole is None else hole
    Image.fromarray(values).save(tmp_path / "a.tif")
    tones = read_photo(tmp_path / "a.tif")[1:, :, 0]
    assert np.abs(tones - GREY[1:] * (255 / 239)).max() < 8


def test_a_thin_drawing_survives_every_stage(compute_tier):
    pixels = np.full((40, 40, 3), 255, np.uint8)
    pixels[20] = 0
    levelled, blurred, drawn = photo.sketch(pixels)
    np.testing.assert_array_equal(levelled, pixels / 255)
    assert len(np.unique(blurred)) > 3 and len(np.unique(drawn)) > 2
    np.testing.assert_array_equal(drawn, photo.sketch.py_func(pixels)[2])


def test_the_embedding_example_pads_and_truncates_with_the_installed_tokenizers(tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    pytest.importorskip("huggingface_hub")
    import embed

    made = tokenizers.Tokenizer(tokenizers.models.WordPiece({"[PAD]": 0, "[UNK]": 1, "a": 2, "b": 3}))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made.save(str(tmp_path / "tokenizer.json"))
    short, long = embed.tokenizer_in(tmp_path, 20).encode_batch(["a b", "b " * 50])
    assert (short.ids, short.attention_mask) == ([2, 3] + [0] * 30, [1, 1] + [0] * 30)
    assert long.ids == [3] * 20 + [0] * 12


@pytest.mark.parametrize(
    "text",
    [
        "1,2.5\n-3,4",
        "\ufeffSurvey of 2024;\r\nx;y\r\n1;2.5\r\n;\r\n-3;4\r\n",
        "# x y\n 1e0  2.5\n-3    4 # last\n",
        '"x"\t"y"\n"1"\t"2.5"\n"-3"\t"4"\n',
        ",x,y\n0,1,2.5\n1,-3,4\n",
        ",0,1\n0,1,2.5\n1,-3,4\n",
    ],
)
def test_points_are_read_as_people_save_them(text, tmp_path):
    (tmp_path / "a.csv").write_bytes(text.encode())
    assert read_points(tmp_path / "a.csv").tolist() == [[1, 2.5], [-3, 4]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1;2,5\n3;4", "line 1 has '2,5'"),
        ("x,y\n#N/A,2\n3,4", "line 2 has '#N/A'"),
        ("1,2\n3,4,5", "line 2 has 3 numbers"),
        ("x,y\n", "one row for each point"),
        ("1,1e30", "below 1e15"),
    ],
)
def test_doubtful_points_are_refused(text, cause, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(SystemExit, match=cause):
        read_points(tmp_path / "a.csv")


def test_reaction_and_diffusion_grow_a_pattern(tmp_path):
    assert "2,000 steps" in run_here("reaction_diffusion", "--size", 64, "--steps", 2000, cwd=tmp_path)
    with Image.open(tmp_path / "reaction-diffusion.png") as picture:
        assert np.asarray(picture)[90:200, 100:250, 1].std() > 30


def test_the_nbody_example_checks_itself(compute_tier):
    options = ("--bodies", 300, "--steps", 2, "--explain")
    printed = run_python(ROOT / "examples" / "nbody.py", *options, TREADLE_PREFER=compute_tier).stdout
    assert "300 bodies" in printed and f"tier={compute_tier!r}" in printed
