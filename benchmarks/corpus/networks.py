"""Layers of neural networks."""

import numpy as np

from benchmarks.corpus.registry import program, singles


def _softmax(x):
    e = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return e / np.sum(e, axis=-1, keepdims=True)


@program(6, 128, lambda r, n: (singles(r, 8, 4, n, 2 * n),))
def softmax(x):
    return _softmax(x)


@program(8, 512, lambda r, n: (singles(r, n, 2 * n), singles(r, 2 * n, n), singles(r, n), singles(r, n, 10)))
def perceptron(x, w1, b1, w2):
    return _softmax(np.maximum(x @ w1 + b1, 0) @ w2)


@program(8, 1024, lambda r, n: (singles(r, 2 * n, n), singles(r, n), singles(r, n)))
def layer_norm_gelu(x, gain, bias):
    y = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + bias
    return 0.5 * y * (1 + np.tanh(0.7978845608 * (y + 0.044715 * y**3)))


@program(6, 256, lambda r, n: tuple(singles(r, 3, 4, n, 32)))
def attention(q, k, v):
    scores = q @ k.transpose(0, 2, 1) * q.shape[-1] ** -0.5
    hidden = np.triu(np.ones(scores.shape[1:], dtype=bool), 1)
    return _softmax(np.where(hidden, -np.inf, scores)) @ v


@program(6, 32, lambda r, n: (singles(r, 4, n, n, 3), singles(r, 3, 3, 3, 16)))
def convolution(images, weights):
    size = weights.shape[0]
    out = np.empty(
        (len(images), images.shape[1] - size + 1, images.shape[2] - size + 1, 16), dtype=np.float32
    )
    for i in range(out.shape[1]):
        for j in range(out.shape[2]):
            patch = images[:, i : i + size, j : j + size, :, np.newaxis]
            out[:, i, j, :] = np.sum(patch * weights[np.newaxis], axis=(1, 2, 3))
    return out


@program(6, 128, lambda r, n: (singles(r, 8, n, n, 16),))
def pool_and_normalise(x):
    count, height, width, channels = x.shape
    pooled = x.reshape(count, height // 2, 2, width // 2, 2, channels).max(axis=(2, 4))
    return (pooled - pooled.mean(axis=0, keepdims=True)) / (pooled.std(axis=0, keepdims=True) + 1e-2)


@program(5, 128, lambda r, n: (singles(r, 20, 32, n), singles(r, n, n) / n, singles(r, n, n) / n))
def recurrence(inputs, wx, wh):
    h = np.zeros(inputs.shape[1:], np.float32)
    for x in inputs:
        h = np.tanh(x @ wx + h @ wh)
    return h
