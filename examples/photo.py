"""Turns a photograph into a sketch with plain NumPy code, and times that code with and without `@td.jit`.

python examples/photo.py [PHOTO] [-o OUT.png]
"""

import importlib.util
import inspect
import statistics
import time
from pathlib import Path

import numpy as np
from labelling import Panel, save_picture
from reading import read_photo
from rich.console import Console
from rich.syntax import Syntax
from running import ExampleParser, extra, fail, phase

import treadle as td


def blur(image):
    p = np.pad(image, 2, mode="edge")
    p = p[:-4] + 4 * p[1:-3] + 6 * p[2:-2] + 4 * p[3:-1] + p[4:]
    return (p[:, :-4] + 4 * p[:, 1:-3] + 6 * p[:, 2:-2] + 4 * p[:, 3:-1] + p[:, 4:]) / 256


@td.jit
def sketch(photo):
    # Levels: the darkest 5% of the values become black, and the lightest 5% white.
    counts = np.cumsum(np.bincount(photo.ravel(), minlength=256))
    black = int(np.argmax(counts > photo.size // 20))
    white = int(np.argmax(counts >= photo.size - photo.size // 20))
    if black == white:
        black, white = 0, 255
    levelled = np.clip((photo.astype(np.float32) - black) / (white - black), 0, 1)

    grey = 0.299 * levelled[..., 0] + 0.587 * levelled[..., 1] + 0.114 * levelled[..., 2]
    blurred = blur(grey)

    # Edges: Sobel's operator, drawn dark on white.
    p = np.pad(blurred, 1, mode="edge")
    across, down = p[:, 2:] - p[:, :-2], p[2:] - p[:-2]
    dx = across[:-2] + 2 * across[1:-1] + across[2:]
    dy = down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]
    edges = 1 - np.minimum(np.sqrt(dx**2 + dy**2), 1)
    return levelled, blurred, edges


def sample_photo():
    """Finds a photograph that scikit-learn ships, without the second that importing it takes."""
    with extra("demo"):
        if (package := importlib.util.find_spec("sklearn")) is None:
            raise ImportError("Name a photograph, or install scikit-learn for its sample")
    return Path(package.origin).parent / "datasets" / "images" / "china.jpg"


def measure(name, function, photo, calls, explain=False):
    """Returns the last call's results, the first call's seconds, and the median seconds of the later ones.

    Each call takes a NumPy array and returns NumPy arrays, so any transfers to and from a GPU are timed too.
    """
    with phase(f"{name}, first call", explain=explain) as first:
        results = function(photo)
    seconds = []
    with phase(f"{name}, later calls", calls) as later:
        for _ in later:
            start = time.perf_counter()
            results = function(photo)
            seconds.append(time.perf_counter() - start)
    return results, first.seconds, statistics.median(seconds)


def main():
    parser = ExampleParser(__doc__)
    parser.add_argument("photo", nargs="?", type=Path, help="default: a sample from scikit-learn")
    parser.add_picture("treadle-photo.png", "--out")
    options = parser.options()
    photo = read_photo(path := options.photo or sample_photo())

    height, width, _ = photo.shape
    print(f"This NumPy code runs on {path.name}, {width} x {height}, with and without @td.jit:")
    source = f"\n{inspect.getsource(blur)}\n{inspect.getsource(sketch.py_func)}"
    Console().print(Syntax("", "python", theme="ansi_dark").highlight(source), soft_wrap=True)

    calls = 21 if photo.size < 1e7 else 3
    expected, numpy_first, numpy_later = measure("NumPy", sketch.py_func, photo, calls)
    results, first, later = measure("Treadle", sketch, photo, calls, options.explain)
    if options.explain:
        print(sketch.explain(photo), end="\n\n")
    print(f"          first call   later calls (median of {calls})")
    print(f"NumPy   {1e3 * numpy_first:9,.1f} ms {1e3 * numpy_later:10,.2f} ms")
    speed = f"{numpy_later / later:.1f} times NumPy's speed"
    print(f"Treadle {1e3 * first:9,.1f} ms {1e3 * later:10,.2f} ms, {speed}")
    print("\nTreadle's first call compiles the code, or loads what an earlier run compiled.")
    for name, ours, theirs in zip(("levelled", "blurred", "edges"), results, expected, strict=True):
        if ours.tobytes() != theirs.tobytes():
            fail(f"The results differ from NumPy's in {np.count_nonzero(ours != theirs):,} values of {name}")
    print("The results equal NumPy's, bit for bit.")

    levelled, blurred, edges = (np.round(255 * each).astype(np.uint8) for each in results)
    save_picture(
        options.output,
        "From a photograph to a sketch, by NumPy code under @td.jit",
        Panel(photo, "1. The photograph"),
        Panel(levelled, "2. Levels: the darkest 5% become black, and the lightest 5% white"),
        Panel(blurred, "3. Grey, and blurred over 5 x 5 pixels"),
        Panel(edges, "4. Edges: darker where the brightness changes faster"),
    )


if __name__ == "__main__":
    main()
