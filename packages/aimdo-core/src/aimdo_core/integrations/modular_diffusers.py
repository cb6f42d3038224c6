"""diffusers' modular pipelines, whose components come late, and the manager that offloads them."""

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import nn

from aimdo_core.base.errors import warn_once
from aimdo_core.base.interrupts import then_always
from aimdo_core.base.patching import Patch
from aimdo_core.modules.targets import components_of, is_modular

from . import accelerate, inputs
from .device_maps import is_our_kind
from .takeover import home_of

_PACKAGE = "diffusers.modular_pipelines"
PIPELINE = f"{_PACKAGE}.modular_pipeline:ModularPipeline"
_MANAGERS = f"{_PACKAGE}.components_manager"
_SWITCH = f"{_MANAGERS}:ComponentsManager.enable_auto_cpu_offload"

accelerate.WHOLE_MODEL_HOOKS.append((_MANAGERS, "CustomOffloadHook"))


def _modules_among(components: Iterable[object]) -> list[nn.Module]:
    return [each for each in components if isinstance(each, nn.Module)]


# ---- Components that come late ----


class Destination(Protocol):
    """How a pipeline was offloaded."""

    @property
    def torch_device(self) -> torch.device: ...
    def load(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...
    def offload(self, modules: list[nn.Module]) -> None: ...


_destinations = weakref.WeakKeyDictionary[Any, Destination]()
_thread = threading.local()


def follow(target: object, destination: Destination) -> None:
    if is_modular(target):
        _destinations[target] = destination


def stop_following(target: object) -> None:
    if is_modular(target):
        _destinations.pop(target, None)


def _destination_of(pipeline: object) -> Destination | None:
    """None while the program has it on the CPU."""
    if not (destination := _destinations.get(pipeline)):
        return None
    firsts = (next(module.parameters(), None) for module in components_of(pipeline).values())
    devices = {first.device for first in firsts if first is not None}
    return destination if not devices or destination.torch_device in devices else None


def _load_components(stock: Any, pipeline: object, /, *args: Any, **kwargs: Any) -> Any:
    before = getattr(_thread, "destination", None)

    def run() -> Any:
        _thread.destination = _destination_of(pipeline)
        return stock(pipeline, *args, **kwargs)

    return then_always(run, lambda: setattr(_thread, "destination", before))


def _load_one(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It is offloaded only later, since diffusers would swallow our errors here."""
    destination: Destination | None = getattr(_thread, "destination", None)
    return destination.load(stock, args, kwargs) if destination else stock(*args, **kwargs)


def _register(stock: Any, pipeline: object, /, **components: object) -> Any:
    if (destination := _destination_of(pipeline)) and (new := _modules_among(components.values())):
        destination.offload(new)
    return stock(pipeline, **components)


PATCHES = (
    Patch(f"{PIPELINE}.load_components", _load_components),
    Patch(f"{_PACKAGE}.modular_pipeline_utils:ComponentSpec.load", _load_one),
    Patch(f"{PIPELINE}.register_components", _register),
    Patch(f"{_MANAGERS}:CustomOffloadHook.init_hook", accelerate.send_to_cpu),
)


# ---- The manager ----

Offload = Callable[[object, object], object]  # a target, to a place


def _stand_in(manager: Any, offload: Offload, device: torch.device) -> None:
    """With its switch on, it turns that on again for each component that it gains."""
    modules = _modules_among(manager.components.values())
    if modules:
        offload(modules, device)
    for module in modules:
        inputs.bring_inputs(module)
    vars(manager).update(model_hooks=[], _auto_offload_enabled=True, _auto_offload_device=device)


def switch_patch(offload: Offload) -> Patch:
    def switch_on(stock: Any, manager: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (home := next(filter(None, map(home_of, manager.components.values())), None)):
            return stock(manager, *args, **kwargs)
        _stand_in(manager, offload, home)
        warn_once(
            "enable_auto_cpu_offload() is not needed: aimdo stays in charge, and offloads all of "
            "the manager's models. To use diffusers' offloading instead, call aimdo.restore() first"
        )
        return None

    return Patch(_SWITCH, switch_on)


def redirecting(offload: Offload) -> Patch:
    def switch_on(
        stock: Any, manager: Any, /, device: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if device is not None and not is_our_kind(device):
            return stock(manager, device, *args, **kwargs)
        place = ("cuda", device) if isinstance(device, int) else (device or "cuda",)
        return _stand_in(manager, offload, torch.device(*place))

    return Patch(_SWITCH, switch_on, exclusive=True)
