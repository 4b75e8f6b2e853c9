"""Learns how to throw the jelly of mpm.py at a goal, by the gradient of 1,000 steps of its simulation.

python examples/learn_jelly.py [-o OUT.png] [--points 1000] [--rounds 12]
"""

import numpy as np
from mpm import JELLY, Point, advance
from running import PLOTS, ExampleParser, at_least, extra, phase, writing

import treadle as td
from treadle import Array, f32, vec2

with extra("plots"):
    from matplotlib.figure import Figure

STEPS, RATE = 1000, 40.0
GOAL = vec2(0.55, 0.2)


@td.kernel
def push(points: Array[Point], velocity: vec2) -> None:
    for p in range(len(points)):
        points[p].velocity = velocity


@td.kernel
def miss(points: Array[Point]) -> f32:
    """The squared distance of the jelly's centre from the goal."""
    total = vec2(0.0)
    for p in range(len(points)):
        total += points[p].position
    away = total / len(points) - GOAL
    return td.dot(away, away)


@td.program
def throw(velocity: vec2, points: Array[Point]):
    push(points, velocity)
    advance(points, STEPS)
    return miss(points)


def block(count):
    points = np.zeros(count, Point.dtype)
    points["position"] = np.random.default_rng(0).uniform(0, 0.12, (count, 2)) + np.array([0.2, 0.1])
    points["strain"], points["packing"], points["material"] = np.eye(2), 1, JELLY
    return points


def learn(count, rounds):
    """Yields each round's velocity, its loss, and where it left the points."""
    gradient, velocity = td.value_and_grad(throw, wrt="velocity"), vec2(0.0, -3.0)
    for _ in range(rounds):
        loss, slope = gradient(velocity, points := block(count))
        yield velocity, loss, points["position"]
        velocity = velocity - RATE * slope


def plot(history, start, path):
    figure = Figure((10, 4), layout="constrained")
    scene, curve = figure.subplots(1, 2)
    for label, places in (("start", start), ("first throw", history[0][2]), ("last throw", history[-1][2])):
        scene.scatter(*places.T, s=2, label=label)
    scene.plot(*GOAL, "k+", markersize=9, label="goal")
    scene.set(xlim=(0, 0.8), ylim=(0, 0.55), aspect="equal", title=f"The jelly after {STEPS:,} steps")
    scene.set(xlabel="x", ylabel="height")
    scene.legend(markerscale=2, loc="upper left")
    curve.semilogy(range(1, len(history) + 1), [loss for _, loss, _ in history], marker="o")
    curve.set(xlabel="round", ylabel="squared distance from the goal", title="Gradient descent")
    figure.suptitle("Learning the velocity with which to throw a block of jelly")
    with writing(path) as draft:
        figure.savefig(draft)


def main():
    parser = ExampleParser(__doc__)
    parser.add_picture("learn_jelly.png", endings=PLOTS)
    parser.add_argument("--points", type=at_least(1), default=1000)
    parser.add_argument("--rounds", type=at_least(1), default=12)
    options = parser.options()
    throws, history = learn(options.points, options.rounds), []
    with phase("Compiling and learning", options.rounds, explain=options.explain) as rounds:
        for number in rounds:
            history.append(next(throws))
            velocity, loss, _ = history[-1]
            print(f"round {number + 1:2}: velocity ({velocity.x:.4f}, {velocity.y:.4f}), loss {loss:.3e}")
    plot(history, block(options.points)["position"], options.output)


if __name__ == "__main__":
    main()
