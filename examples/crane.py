"""A PyTorch network learns to drive a crane that Treadle simulates, so that its load stops at the origin.

python examples/crane.py [-o OUT.png] [--rounds 150]
"""

import math

from running import PLOTS, ExampleParser, at_least, extra, phase, writing

import treadle as td
from treadle import Array, f32, vec4

with extra("plots,torch"):
    import torch
    from matplotlib.figure import Figure

    import treadle.torch

CRANES, DECISIONS, SUBSTEPS, DT = 64, 30, 20, 0.005
GRAVITY, ROPE = 9.8, 1.0


@td.kernel
def swing(states: Array[vec4], pushes: Array[f32]):
    """A state is the trolley's place and speed, and the rope's angle and its rate of change."""
    for i in range(len(states)):
        place, speed, angle, spin = states[i]
        for _ in range(SUBSTEPS):
            speed += DT * pushes[i]
            spin -= DT * (GRAVITY * math.sin(angle) + pushes[i] * math.cos(angle)) / ROPE
            place, angle = place + DT * speed, angle + DT * spin
        states[i] = vec4(place, speed, angle, spin)
    return states


advance = treadle.torch.function(swing)


def drive(network, states):
    """Gives the states after each of the network's decisions."""
    path = []
    for _ in range(DECISIONS):
        path.append(states := advance(states, 4 * network(states)[:, 0]))
    return torch.stack(path)


def learn(rounds):
    """Yields each round's loss, and the cranes' paths."""
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    optimiser = torch.optim.Adam(network.parameters(), lr=0.01)
    starts = (2 * torch.rand(CRANES, 4) - 1) * torch.tensor([1.5, 0, 0.4, 0])
    for _ in range(rounds):
        path = drive(network, starts)
        loss = path[-5:].square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.item(), path.detach()


def plot(history, path):
    figure = Figure((12, 3.6), layout="constrained")
    *scenes, curve = figure.subplots(1, 3)
    times = DT * SUBSTEPS * torch.arange(1, DECISIONS + 1)
    for scene, title, (_, states) in zip(
        scenes, ("Untrained", "Trained"), (history[0], history[-1]), strict=True
    ):
        scene.plot(times, states[:, :12, 0] + ROPE * states[:, :12, 2].sin())
        scene.set(xlabel="seconds", ylabel="place of the load, in metres", title=title)
    curve.semilogy(range(1, len(history) + 1), [loss for loss, _ in history], "black")
    curve.set(xlabel="round", ylabel="mean square of the last states", title="Training")
    figure.suptitle("A network learns to stop a crane's load at 0. Each line starts from another state.")
    with writing(path) as draft:
        figure.savefig(draft)


def main():
    parser = ExampleParser(__doc__)
    parser.add_picture("crane.png", endings=PLOTS)
    parser.add_argument("--rounds", type=at_least(1), default=150)
    options = parser.options()
    attempts, history = learn(options.rounds), []
    with phase("Compiling and learning", options.rounds, explain=options.explain) as rounds:
        for number in rounds:
            history.append(next(attempts))
            if number % 10 == 0 or number + 1 == options.rounds:
                print(f"round {number + 1:3}: loss {history[-1][0]:.3e}")
    if options.explain:
        print(swing.explain())
    plot(history, options.output)


if __name__ == "__main__":
    main()
