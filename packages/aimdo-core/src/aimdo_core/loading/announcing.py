"""Tells `aimdo run` what has been offloaded, by whichever call."""

import threading
import weakref
from collections.abc import Callable, Iterable

from torch import nn

from aimdo_core.base.interrupts import Result, then_always
from aimdo_core.base.sizes import format_size
from aimdo_core.engine.model import Model
from aimdo_core.modules.inventory import weights_of

listeners: list[Callable[[str], None]] = []
_announced = weakref.WeakSet[Model]()
_thread = threading.local()


def announce(modules: Iterable[nn.Module]) -> None:
    if not listeners:
        return
    if (gathered := getattr(_thread, "gathered", None)) is not None:
        gathered += modules
        return
    names, devices = [], set()
    for module in modules:
        if weights := [each for each in weights_of([module]) if each.model not in _announced]:
            _announced.update(each.model for each in weights)
            devices |= {str(each.model.device.torch_device) for each in weights}
            size = format_size(sum(each.size for each in weights))
            names.append(f"{type(module).__name__} ({size})")
    for listener in listeners if names else ():
        listener(f"{', '.join(names)} to {', '.join(sorted(devices))}")


def together(action: Callable[[], Result]) -> Result:
    """All that it offloads makes one announcement."""
    before, gathered = getattr(_thread, "gathered", None), list[nn.Module]()

    def run() -> Result:
        _thread.gathered = gathered
        return action()

    def finish() -> None:
        _thread.gathered = before
        announce(gathered)

    return then_always(run, finish)
