"""Trains a small convolutional network on scikit-learn's handwritten digits, and plots its loss.

    python examples/digits.py [--epochs 12] [-o OUT.png] [--save WEIGHTS.safetensors]

It needs the `models` extra. The step is recorded once, and every tier ends with the same weights.
"""

import hashlib

import numpy as np
from running import PLOTS, ExampleParser, at_least, extra, phase, writing

import treadle as td
from treadle import nn
from treadle.nn import functional as F

with extra("models"):
    from matplotlib.figure import Figure
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

BATCH = 32
RATE = 0.005


def network():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.25),
        nn.Linear(32 * 4 * 4, 10),
    )


def train(model, images, labels, epochs):
    """Gives the loss of every step."""
    optimiser = nn.optim.AdamW(model.parameters(), lr=RATE)

    @td.program
    def step(chosen):
        batch = images.device.tensor(chosen)
        optimiser.zero_grad()
        loss = F.cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        optimiser.step()
        return loss

    random, losses = np.random.default_rng(0), []
    for epoch in epochs:
        optimiser.param_groups[0]["lr"] = RATE * (1 - epoch / epochs.total)
        order = random.permutation(len(labels)).astype(np.int32)
        batches = order[: len(order) // BATCH * BATCH].reshape(-1, BATCH)
        # The device is waited for once an epoch.
        losses.extend(nn.cat([step(td.resident(chosen))[None] for chosen in batches]).data())
    return losses


def plot(losses, accuracy, path):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.semilogy(losses, linewidth=0.8)
    axes.set(xlabel="step", ylabel=f"cross-entropy of a batch of {BATCH} digits")
    axes.set_title(f"Training loss on handwritten digits ({accuracy:.1%} of held-out digits right)")
    with writing(path) as draft:
        figure.savefig(draft)


def main():
    parser = ExampleParser(__doc__)
    parser.add_tier()
    parser.add_argument("--epochs", type=at_least(1), default=12)
    parser.add_picture("treadle-digits.png", "--plot", endings=PLOTS)
    parser.add_output("--save", help="a safetensors file for the weights")
    options = parser.options()

    digits, device = load_digits(), nn.Device(options.tier)
    split = train_test_split(
        digits.images[:, np.newaxis] / 16,
        digits.target,
        test_size=0.25,
        random_state=0,
        stratify=digits.target,
    )
    images, held_images, labels, held_labels = map(device.tensor, split)
    model = network().to(device)
    with phase("Compiling and training", options.epochs, explain=options.explain) as epochs:
        losses = train(model, images, labels, epochs)
    print(f"{len(losses)} steps in {epochs.seconds:.1f} s, compiling included")

    with phase("Testing"), nn.no_grad():
        accuracy = (model.eval()(held_images).argmax(1) == held_labels).mean().item()
    print(f"Accuracy on {len(held_labels)} held-out digits: {accuracy:.1%}")
    if options.explain:
        weights = b"".join(each.data().tobytes() for each in model.parameters())
        print(f"The weights' SHA-256 starts with {hashlib.sha256(weights).hexdigest()[:16]}")
    plot(losses, accuracy, options.output)
    if options.save:
        with writing(options.save) as draft:
            nn.save(model.state_dict(), draft)


if __name__ == "__main__":
    main()
