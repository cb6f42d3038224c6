"""Which operations this process is offered. It imports Triton only if that is there."""

import functools
from typing import NamedTuple

from ._runtime import targets


class Offer(NamedTuple):
    operations: tuple[str, ...] = ()
    reason: str | None = None  # why there are none
    targets: tuple[str, ...] = ()


@functools.cache
def offer() -> Offer:
    """What all its GPUs can run, since a launch follows its tensor."""
    if reason := targets.what_is_missing():
        return Offer(reason=reason)
    gpus = list(dict.fromkeys(map(targets.target_of, targets.devices())))
    names = tuple(target.name for target in gpus)
    try:
        from . import _probe

        _probe.try_out(gpus)
    except Exception as error:  # Triton's compilers and loaders raise every kind
        detail = f"{type(error).__name__}: {str(error).strip()[-300:]}"
        reason = (
            f"this Triton cannot run a kernel on {' and '.join(names)} ({detail}): install the one "
            "that came with your torch, and a C compiler. RDNA 2 needs a Triton before 3.9"
        )
        return Offer(reason=reason, targets=names)
    return Offer(_probe.operations_on(gpus), None, names)
