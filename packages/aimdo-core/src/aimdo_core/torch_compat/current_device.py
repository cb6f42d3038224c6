"""Makes a GPU the current one for a while."""

from collections.abc import Callable

import torch

from aimdo_core.base.interrupts import Result, then_always


def on_gpu(ordinal: int, action: Callable[[], Result]) -> Result:
    switch = torch.cuda.device(ordinal)

    def run() -> Result:
        switch.__enter__()  # type: ignore[no-untyped-call]
        return action()

    return then_always(run, lambda: switch.__exit__(None, None, None))
