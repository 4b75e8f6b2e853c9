"""Generated kernels give, on every tier that takes them, the bits that NumPy gives."""

import math
import warnings

import numpy as np
import pytest
from fuzzing import available_tiers, fuzz, is_fair, load, oracle, time_limit
from fuzzing.kernels import BINS, VECTORS, programs

import treadle as td

NAMES = {
    **{name: getattr(td, name) for name in (*oracle.DTYPES, *VECTORS, "Array") if name != "bool"},
    "td": td,
    "np": np,
    "inf": math.inf,
    "nan": math.nan,
    "in_order": range,
}


def special_values(dtype):
    if dtype.kind == "f":
        edges = [2.0**power for power in (23, 24, 31, 32, 52, 53, 63, 64)]
        sizes = np.array([0, 0.5, 1, 1.5, 2.5, 1e-12, np.inf, np.nan, np.finfo(dtype).max, *edges], dtype)
        sizes = np.concatenate([sizes, np.nextafter(sizes[1:], 0)])
        return np.concatenate([sizes, -sizes])
    limits = np.iinfo(dtype)
    edges = [0, limits.min, limits.max, 32, 64, 2**24, 2**31, 2**32, 2**53, 2**62 + 2**38]
    return np.array([(edge + step) % 2**64 for edge in edges for step in (-1, 0, 1)], "u8").astype(dtype)


def random_values(rng, type, length, special_share):
    dtype, shape = type.dtype, (length, *type.shape)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind == "f":
        plain = rng.standard_normal(shape) * 10.0 ** rng.integers(-2, 4, shape)
    else:
        anything = rng.integers(0, 2**64, shape, "u8").astype(dtype)
        plain = np.where(rng.random(shape) < 0.3, anything, rng.integers(-9, 40, shape).astype(dtype))
    special = rng.choice(special_values(dtype), shape)
    return np.where(rng.random(shape) < special_share, special, plain.astype(dtype))


def random_arguments(program, rng, special_share):
    sizes = {"height": program.height, "width": program.width, "n": program.height * program.width}
    arguments = {name: np.int32(size) for name, size in sizes.items()}
    for name, annotation in program.parameters.items():
        if name not in sizes:
            type = oracle.Type(annotation.removeprefix("Array[").removesuffix("]"))
            values = random_values(rng, type, BINS if name.startswith("bins") else sizes["n"], special_share)
            arguments[name] = values if annotation.startswith("Array") else values[0]
    return arguments


def copied(arguments):
    return {name: value.copy() for name, value in arguments.items()}


def promised_case(program):
    """Arguments on which all tiers must agree, and what the call gives: values by name, or a `Failed`."""
    rng = np.random.default_rng(program.seed)
    arguments = random_arguments(program, rng, (0.3, 0.02, 0.0)[program.seed % 3])
    for attempt in range(8):
        after = copied(arguments)
        try:
            return arguments, dict(enumerate(oracle.evaluate(program, after))) | after
        except oracle.Failed as failure:
            return arguments, failure
        except oracle.Exempt as exempt:
            calmer = random_arguments(program, rng, 0.0)
            if not exempt.args or attempt >= 4:
                arguments = calmer
                continue
            for name, annotation in program.parameters.items():
                if annotation.startswith("Array") and not name.startswith("bins"):
                    rows = np.array(exempt.args)
                    for read in (rows, rows - 1, -1 - rows):
                        arguments[name][read] = calmer[name][read]
    return arguments, None


def compare(tier, kernel, arguments, expected):
    if isinstance(expected, oracle.Failed):
        with pytest.raises(expected.errors, match=rf"line {expected.line}\b"):
            kernel(**arguments)
        return
    found = dict(enumerate(map(np.asarray, kernel(**arguments) or ()))) | arguments
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():
        got = found[name]
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"{name} on {tier}"
        bits = f"u{got.itemsize}"
        differs = (got.view(bits) != wanted.view(bits)) & ((got == got) | (wanted == wanted))
        assert not differs.any(), (
            f"{name} on {tier}, at {np.argwhere(differs)[:4].tolist()}: "
            f"{got[differs][:4].tolist()} should be {wanted[differs][:4].tolist()}"
        )


def check(program):
    arguments, expected = promised_case(program)
    if expected is None:
        return ["outside the promise"]
    kernel = td.kernel(load(program.source, NAMES)["kernel"])
    labels = ["fails"] if isinstance(expected, oracle.Failed) else []
    in_order = "in_order" in program.source
    for tier in ["cpu"] if in_order else available_tiers():
        try:
            with td.using(prefer=[tier]), warnings.catch_warnings():
                warnings.simplefilter("ignore" if in_order else "error", td.SequentialWarning)
                compare(tier, kernel, copied(arguments), expected)
            labels.append(tier)
        except td.TierError as error:
            if not is_fair(error):
                raise
        except td.CompileError as error:
            if not any(words in str(error) for words in ("the change would be lost", "keeps a copy")):
                raise
            return ["changes what Python would share"]
    return labels


@time_limit
def test_every_tier_gives_numpys_bits():
    tally = fuzz(programs(), check, seconds=60)
    assert tally["cpu"] > tally["cases"] / 2
    assert all(tally[tier] for tier in available_tiers())
