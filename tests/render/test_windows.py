"""Windows, on an X server of the test's own, whose screen is a file."""

import importlib.util
import shutil
import subprocess

import pytest

from tests.conftest import DRAWING_TIERS, require
from tests.processes import ROOT, run_python, run_script

EXAMPLE = ROOT / "examples" / "reaction_diffusion.py"
SCREEN = (200, 120)


@pytest.fixture(scope="module")
def display(tmp_path_factory):
    """The variables for a process that shows its windows there."""
    if not (shutil.which("Xvfb") and importlib.util.find_spec("glfw")):
        pytest.skip("it needs Xvfb and glfw")
    folder = tmp_path_factory.mktemp("screen")
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-noreset", "-nocursor", "-fbdir", folder]
    command += ["-screen", "0", "{}x{}x24".format(*SCREEN)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        yield {
            "DISPLAY": f":{server.stdout.readline().strip()}",
            "RENDERCANVAS_BACKEND": "glfw",
            "SCREEN_FILE": folder / "Xvfb_screen0",
        }
        server.terminate()


SHOW = """
    import ctypes, os, time, glfw

    @td.fragment
    def ramp(pos: td.vec2) -> td.vec4:
        return td.vec4(pos.x / 96, pos.y / 64, 0.25, 1.0)

    def on_screen():
        x, y = glfw.get_window_pos(canvas._surface._window)
        pixels = np.fromfile(os.environ["SCREEN_FILE"], np.uint8)[-4 * 200 * 120 :].reshape(120, 200, 4)
        return pixels[y : y + 64, x : x + 96, 2::-1]

    def present_until(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            canvas.present()

    canvas = td.Canvas.window(96, 64, tier=os.environ["TIER"])
    glfw.set_window_pos(canvas._surface._window, 8, 8)
    canvas.clear((1, 0, 0.2, 1))
    present_until(lambda: (on_screen() == [255, 0, 51]).all())
    ramp.draw(canvas)
    with td.trace() as report:
        canvas.present()
    assert report.readbacks == (canvas.tier == "webgl2")
    present_until(lambda: (on_screen() == canvas.read()[..., :3]).all())

    canvas._surface._on_cursor_pos(canvas._surface._window, 30.0, 20.0)
    canvas._surface._on_key(canvas._surface._window, glfw.KEY_UP, 0, glfw.PRESS, 0)
    canvas._surface._on_key(canvas._surface._window, glfw.KEY_A, 0, glfw.PRESS, glfw.MOD_SHIFT)
    canvas._surface._on_mouse_button(canvas._surface._window, glfw.MOUSE_BUTTON_1, glfw.PRESS, 0)
    canvas.present()
    assert (canvas.mouse, canvas.keys) == ((30, 20), {"ArrowUp", "a", "Mouse1"})
    canvas._surface._on_key(canvas._surface._window, glfw.KEY_A, 0, glfw.RELEASE, 0)
    glfw.set_window_size(canvas._surface._window, 192, 32)
    present_until(lambda: canvas.mouse == (15, 40))
    assert canvas.keys == {"ArrowUp", "Mouse1"}

    assert not hasattr(ctypes.CDLL(None), "LLVMContextCreate"), "Mesa's LLVM is among the global symbols"
    assert not canvas.closed
    glfw.set_window_should_close(canvas._surface._window, True)
    present_until(lambda: canvas.closed)
    canvas.present()
    assert canvas.read().shape == (64, 96, 4)
"""


@pytest.mark.parametrize("name", DRAWING_TIERS)
def test_a_window_shows_its_canvas_and_follows_its_user(display, name, tmp_path):
    require(name)
    require("webgpu")
    assert "Traceback" not in run_script(tmp_path, SHOW, TIER=name, **display).stderr


def test_present_raises_the_error_of_a_draw(tmp_path):
    script = """
        @td.fragment
        def overrun(pos: td.vec2, a: Array[f32]) -> td.vec4:
            return td.vec4(a[int(pos.x)])

        canvas = td.Canvas.window(8, 8)
        overrun.draw(canvas, td.zeros(8))
        canvas.present()
        overrun.draw(canvas, td.zeros(7))
        print("sound so far")
        canvas.present()
    """
    done = run_script(tmp_path, script, status=1, RENDERCANVAS_BACKEND="offscreen")
    assert "sound so far" in done.stdout and "IndexError" in done.stderr


def test_without_a_display_there_is_an_error_and_no_crash(display, tmp_path):
    nowhere = {**display, "DISPLAY": "", "WAYLAND_DISPLAY": "", "XDG_RUNTIME_DIR": tmp_path}
    assert "no window can be opened" in run_python(EXAMPLE, "--window", status=1, **nowhere).stderr


def test_the_example_runs_in_a_window(display, tmp_path):
    require("webgpu")
    done = run_python(EXAMPLE, "--window", "--size", 32, "--steps", 100, cwd=tmp_path, **display)
    assert "Traceback" not in done.stderr
