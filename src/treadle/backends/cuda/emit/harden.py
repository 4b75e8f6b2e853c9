"""Rewrites the code that LLVM's last stage or NVIDIA's assembler is known to get wrong.

It works on text, because LLVM makes these forms itself, from code that had none.
"""

from __future__ import annotations

import re

_STORE = re.compile(r"^\tst\.[\w.]+\.[bsu](8|16|32) \t\[[^]]*\], (.*);$", re.MULTILINE)
_REGISTER = re.compile(r"%(rd?)\d+")
_BITS = {"r": 32, "rd": 64}
_NEGATION = re.compile(r"^\t(?:neg\.s32 \t(%r\d+),|sub\.s32 \t(%r\d+), 0,) (%r\d+);$", re.MULTILINE)
_NEGATIVE_MULTIPLE = re.compile(r"^\tmul\.lo\.s32 \t(%r\d+, %r\d+, -\d+);$", re.MULTILINE)
_WITH_ZERO = "\t{{ .reg .b32 %zero; mov.u32 %zero, %dynamic_smem_size; {}; }}"
"""No launch has dynamic shared memory, which the assembler cannot know."""
_TEST_AGAINST_ZERO = re.compile(
    r"fcmp ([ou][lg])t (float|double) (%[\w.]+), -?0\.0+(?:e\+00)?$", re.MULTILINE
)
_LEAST = {"float": 0x36A0 << 48, "double": 1}
"""The least positive numbers, as the bits of a double, which is how LLVM spells both."""


def without_tests_against_zero(optimised: str) -> str:
    """Takes LLVM IR. `x if x < 0 else 0` would become a minimum, which is wrong for a negative zero."""

    def against_least(test: re.Match[str]) -> str:
        order, type, operand = test.groups()
        return f"fcmp {order}e {type} {operand}, 0x{_LEAST[type] | order.endswith('l') << 63:016X}"

    return _TEST_AGAINST_ZERO.sub(against_least, optimised)


def hardened(ptx: str) -> str:
    ptx = _STORE.sub(_narrowed_first, ptx)
    # Where it joins two minima or maxima in one instruction, the assembler drops an operand's negation.
    ptx = _NEGATION.sub(_WITH_ZERO.format(r"sub.s32 \1\2, %zero, \3"), ptx)
    return _NEGATIVE_MULTIPLE.sub(_WITH_ZERO.format(r"mad.lo.s32 \1, %zero"), ptx)


def _narrowed_first(store: re.Match[str]) -> str:
    """A store may take the low bits of a wider register, but if that holds a float it is converted."""
    bits, text, steps = max(int(store[1]), 16), store[0].strip(), list[str]()

    def narrowed(register: re.Match[str]) -> str:
        if _BITS[register[1]] <= bits:
            return register[0]
        low = f"%low{len(steps)}"
        steps.append(f".reg .b{bits} {low}; cvt.u{bits}.u{_BITS[register[1]]} {low}, {register[0]};")
        return low

    values = _REGISTER.sub(narrowed, store[2])
    return f"\t{{ {' '.join(steps)} {text.removesuffix(store[2] + ';')}{values}; }}" if steps else store[0]
