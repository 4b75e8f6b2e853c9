"""What a canvas asks of a GPU tier."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

import numpy as np

from treadle import ir
from treadle.backends.base import Allocation, Compilation, Driver, Launch
from treadle.errors import Declined
from treadle.target import Limits

Blend = Literal["alpha", "add"] | None


class Stages(NamedTuple):
    """As `passes.drawing` takes them. Their buffers and parameters correspond, one by one.

    The first parameter is the number of instances.
    """

    vertex: ir.Function
    fragment: ir.Function
    blend: Blend
    indices: int | None
    """The position of the buffer from which the device takes each vertex's number."""


class Painter(Driver):
    """A tier's pictures. They are RGBA bytes, top row first, and their `itemsize` is that of a row.

    It is a driver of its own so that a canvas's cell moves, fills and reads as any other does.
    """

    takes_indices: bool
    """Whether `Stages.indices` may be given. Otherwise the vertex stage looks its index up."""
    longest_side: int

    def __init__(self, driver: Driver) -> None:
        self.name, self.description, self.is_software = driver.name, driver.description, driver.is_software
        self._owner = driver

    @property
    def loss(self) -> str | None:
        return self._owner.loss

    @abstractmethod
    def link(self, stages: Stages, on_device: frozenset[int], limits: Limits) -> Linked:
        """`on_device` are the positions of the numbers that are passed by address. Raises `Declined`."""

    def compile(self, function: ir.Function, on_device: frozenset[ir.Param], limits: Limits) -> Compilation:
        raise Declined("a canvas's pixels can only be drawn on")

    def release(self, allocation: Allocation) -> None:
        """A picture is freed with the last reference, after the commands that use it."""

    def copy(self, source: Allocation, target: Allocation) -> None:
        self.download(source, data := np.empty(source.nbytes, np.uint8))
        self.upload(target, data)


class Linked(ABC):
    """The two stages, ready on a device."""

    @abstractmethod
    def prepare(self, corners: int) -> Launch:
        """For instances of so many corners. The launch takes the picture, and then what the stages take."""
