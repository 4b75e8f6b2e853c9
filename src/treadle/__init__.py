"""Treadle runs plain Python loops on any GPU, or on every core of a machine without one."""

from treadle.errors import CompileError, DeviceError, RaceError, SequentialWarning, TierError

__all__ = ["CompileError", "DeviceError", "RaceError", "SequentialWarning", "TierError"]
