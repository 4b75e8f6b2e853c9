"""Operations on Dask arrays. They are lazy, and give the bits that one machine gives, whatever the chunks."""

from importlib.util import find_spec as _find_spec

if _find_spec("dask") is None:
    raise ModuleNotFoundError(
        'treadle.dask needs Dask; install it with pip install "treadle[dask]"', name="dask"
    )

from treadle.dask.operations import histogram, reduce, sum

__all__ = ["histogram", "reduce", "sum"]
