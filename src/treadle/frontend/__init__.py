"""Translates Python source to typed IR by partial evaluation: calls are inlined, and aggregates taken apart.

Start reading at `translation.py`. Importing this package loads only what a cached call needs, which is a
function's signature and captures. The translator is loaded when one of its names is first used.
"""

from typing import TYPE_CHECKING, Any

from treadle.frontend import originals  # noqa: F401 - it copies modules as they are now
from treadle.frontend.captures import Captures
from treadle.frontend.signatures import ParameterSpec, Signature, remember, signature

__all__ = ["Captures", "ParameterSpec", "Signature", "remember", "signature"]
__all__ += ["Translation", "template", "translate", "translate_entry", "translate_helper"]

if TYPE_CHECKING:
    from treadle.frontend.translation import (
        Translation,
        template,
        translate,
        translate_entry,
        translate_helper,
    )
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from treadle.frontend import translation

        return getattr(translation, name)
