"""An optimiser's state in PyTorch's form, and in the flat form that a safetensors file can hold."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np


class OptimiserState(dict[str, Any]):
    """`state` has the arrays of each parameter by its number, and `param_groups` the options."""

    def flattened(self) -> dict[str, Any]:
        """The options become the bytes of JSON, since a tensor would round them."""
        text = json.dumps(self["param_groups"], default=float)
        arrays = {f"state.{at}.{name}": x for at, own in self["state"].items() for name, x in own.items()}
        return arrays | {"param_groups": np.frombuffer(text.encode(), np.uint8)}


def nested(given: Mapping[str, Any]) -> tuple[Mapping[int, Mapping[str, Any]], list[dict[str, Any]]]:
    """Gives the arrays and the groups of a state in either form."""
    if not isinstance(given, Mapping) or "param_groups" not in given:
        raise ValueError(
            "this is no optimiser's state, as it has no `param_groups`; pass what state_dict() gave"
        )
    if "state" in given:
        return given["state"], given["param_groups"]
    state: dict[int, dict[str, Any]] = {}
    for key in given.keys() - {"param_groups"}:
        _, at, name = key.split(".")
        state.setdefault(int(at), {})[name] = given[key]
    groups = json.loads(np.asarray(given["param_groups"]).astype(np.uint8).tobytes())
    return state, [{name: tuple(x) if name == "betas" else x for name, x in each.items()} for each in groups]
