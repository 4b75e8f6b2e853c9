"""Trains a small convolutional network on scikit-learn's handwritten digits, and plots its loss.

    python examples/digits.py --epochs 12 --plot loss.png

It needs the `models` extra. The step is recorded once, and every tier ends with the same weights.
"""

import argparse
import hashlib
import time

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import treadle as td
from treadle import nn
from treadle.nn import functional as F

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
    for epoch in (progress := trange(epochs, unit="epoch")):
        optimiser.param_groups[0]["lr"] = RATE * (1 - epoch / epochs)
        order = random.permutation(len(labels)).astype(np.int32)
        batches = order[: len(order) // BATCH * BATCH].reshape(-1, BATCH)
        # The device is waited for once an epoch.
        of_epoch = nn.cat([step(td.resident(chosen))[None] for chosen in batches]).data()
        progress.set_postfix(loss=f"{of_epoch.mean():.4f}")
        losses.extend(of_epoch)
    return losses


def plot(losses, path):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.semilogy(losses, linewidth=0.8)
    axes.set(xlabel="step", ylabel="cross-entropy", title="Training loss")
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tier", default="auto", choices=["auto", "cuda", "webgpu", "webgl2", "cpu"])
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--plot", default="treadle-digits.png", help="where the plot of the loss goes")
    parser.add_argument("--save", help="a safetensors file for the weights")
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")

    digits, device = load_digits(), nn.Device(options.tier)
    split = train_test_split(
        digits.images[:, np.newaxis] / 16,
        digits.target,
        test_size=0.25,
        random_state=0,
        stratify=digits.target,
    )
    images, held_images, labels, held_labels = map(device.tensor, split)
    model, start = network().to(device), time.perf_counter()
    losses = train(model, images, labels, options.epochs)
    print(f"{len(losses)} steps on {device.tier} in {time.perf_counter() - start:.1f} s, compiling included")

    with nn.no_grad():
        accuracy = (model.eval()(held_images).argmax(1) == held_labels).mean().item()
    print(f"Accuracy on {len(held_labels)} held-out digits: {accuracy:.1%}")
    weights = b"".join(each.data().tobytes() for each in model.parameters())
    print(f"The weights' SHA-256 starts with {hashlib.sha256(weights).hexdigest()[:16]}")
    plot(losses, options.plot)
    print(f"Wrote {options.plot}")
    if options.save:
        nn.save(model.state_dict(), options.save)


if __name__ == "__main__":
    main()
