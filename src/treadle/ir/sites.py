"""Failure sites: what a failed check raises, and how the numbers that it carries enter the message."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.errors import DeviceError, Span
from treadle.ir.types import BOOL, F32, U32, Number, ScalarType

MOST_FIELDS = 64
"""Of one message."""

_CODES = {"bool": "I", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "f32": "f", "f64": "d"}


PARTS: dict[str, Callable[[Any], str]] = {
    "half": lambda x: str(np.float16(x)),
    "real": lambda x: "" if str(x) == "0.0" else f"({x!s}".removesuffix(".0"),
    "plus": lambda x: "+" * x,
    "imaginary": lambda x: str(x).removesuffix(".0") + "j",
    "end": lambda x: ")" * x,
}
"""In the place of a format, each of these shows a part of a number that the IR has no type for."""


class Field(NamedTuple):
    """A place in a site's message for a number that is known only at run time."""

    at: int
    """How many characters of the message come before it."""
    type: ScalarType
    spec: str = ""
    """In Python's format specification mini-language."""
    as_text: bool = False
    """Whether `spec` applies to the number's `str`, as it does after `!s` or `!r`."""

    def validate(self) -> None:
        """Raises `ValueError` unless `spec` gives a short text for every number of the type."""
        if re.search(r"\d{4}|c$", self.spec):
            raise ValueError("a run-time number takes no format `c`, and no width or precision above 999")
        self.text(0.0 if self.type.is_float else 0)

    def text(self, number: Number) -> str:
        value: Any = bool(number) if self.type is BOOL else np.float32(number) if self.type is F32 else number
        if self.spec in PARTS:
            return PARTS[self.spec](value)
        return format(str(value) if self.as_text else value, self.spec)


class Fault(int):
    """The `code` of the site at which a call failed, together with the numbers that its message shows."""

    data: bytes
    """In the site's `packing`, perhaps followed by padding."""

    def __new__(cls, code: int, data: bytes) -> Fault:
        made = super().__new__(cls, code)
        made.data = data
        return made


class Site(NamedTuple):
    """What to raise when a check fails.

    Of several failures, the one with the least `rank` is raised, and of those the earliest iteration's.
    """

    order: int
    """Its position among the sites of a specialised function."""
    error: type[Exception]
    message: str
    """Plain text, never a template: `fields` says where numbers go."""
    span: Span | None
    kernel: str | None = None
    """In a program, the call that it belongs to."""
    fields: tuple[Field, ...] = ()
    """One for each of the check's `values`, from left to right."""
    tied: int = 0
    """How many of the sites just before it are on the same line of the same loop."""

    @property
    def rank(self) -> int:
        return self.order - self.tied

    @property
    def code(self) -> int:
        """How a tier names it: never 0, and greatest for the earliest site."""
        return U32.highest - self.order

    @property
    def packing(self) -> struct.Struct:
        """How a tier hands over the numbers: one after another, each in one or two 32-bit words."""
        return struct.Struct("<" + "".join(_CODES[field.type.name] for field in self.fields))

    def text(self, numbers: Sequence[Number]) -> str:
        """The message, with a number in each field."""
        pieces, start = [], 0
        for field, number in zip(self.fields, numbers, strict=True):
            pieces += [self.message[start : field.at], field.text(number)]
            start = field.at
        return "".join([*pieces, self.message[start:]])

    def with_index(self, index: ScalarType, length: ScalarType) -> Site:
        """The site of a `Bound`, extended to show the index and the length that it was checked against."""
        first = f"{self.message} (index "
        second = f"{first}, length "
        return self._replace(
            message=f"{second})", fields=(Field(len(first), index), Field(len(second), length))
        )


CUT_SHORT = Site(
    0,
    DeviceError,
    "the driver cut a loop short (a software driver ends an invocation's loops after 65,535 trips in all). "
    "Use the CPU tier or a hardware adapter, or split the loop",
    None,
)
"""The first site of every function: whatever else failed afterwards may be its consequence."""
