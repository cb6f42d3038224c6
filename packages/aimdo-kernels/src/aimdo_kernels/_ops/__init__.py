"""The operations, with a file for each family. Importing this puts them all in `calls.plans`."""

from collections.abc import Sequence

from .._runtime.calls import plans
from .._runtime.targets import Target
from . import adaln, gemm, gguf, rope, rowwise, tensorwise

FAMILIES = (adaln, gemm, gguf, rope, rowwise, tensorwise)


def operations_on(gpus: Sequence[Target]) -> tuple[str, ...]:
    has_products = all(target.has_products for target in gpus)
    return tuple(name for name in sorted(plans) if has_products or name not in gemm.NAMES)


def function(name: str) -> object:
    return next(getattr(family, name) for family in FAMILIES if hasattr(family, name))
