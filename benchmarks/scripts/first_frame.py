"""The first frame of examples/particles.py, once the device is open. Its argument: how many particles."""

import sys
from pathlib import Path

from stopwatch import Stopwatch

import treadle as td

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import particles

td.adapters()
watch = Stopwatch()
canvas = td.Canvas(particles.WIDTH, particles.HEIGHT)
pool, used, clock = particles.empty_state(int(sys.argv[1]))
particles.frame(canvas, pool, used, clock)
td.wait()
watch.report(lambda: [int(used.read()[0]), int(clock.read()[0]), int(canvas.read()[..., :3].max() > 16)])
