"""Python source to typed IR, by partial evaluation: aggregates are taken apart and calls are inlined."""

# Importing these enters their handlers in the tables of intrinsics and of parameters.
from treadle.frontend import functions, resources, subgroups, textures  # noqa: F401
from treadle.frontend.captures import Captures
from treadle.frontend.signatures import Parameter, Signature, remember, signature
from treadle.frontend.translation import Translation, template, translate, translate_helper
from treadle.frontend.workgroups import translate_entry

__all__ = [
    "Captures",
    "Parameter",
    "Signature",
    "Translation",
    "remember",
    "signature",
    "template",
    "translate",
    "translate_entry",
    "translate_helper",
]
