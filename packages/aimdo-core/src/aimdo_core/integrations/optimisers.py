"""torch.optim. The program's own optimiser runs, and only where its tensors lie is ours to say."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from aimdo_core.base.patching import Patch
from aimdo_core.device.device import Device
from aimdo_core.device.registry import open_devices
from aimdo_core.engine.model import models_on
from aimdo_core.spilling import interception
from aimdo_core.spilling.tracking import MIN_BYTES
from aimdo_core.tensor.offloaded import OffloadedTensor, is_dense
from aimdo_core.tensor.special import SPECIAL_OPERATORS, like
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.compile_guards import never_compiled, starts_no_graph
from aimdo_core.torch_compat.plain_tensors import geometry_of
from aimdo_core.training import fitting
from aimdo_core.training.stepping import Lists, Step
from aimdo_core.training.training import training_on

_ADAMS = ("adam", "adamax", "nadam", "radam")
_BY_ELEMENTS = (*_ADAMS, "adadelta", "adagrad", "asgd", "rmsprop", "rprop", "sgd")
_is_compiling = torch.compiler.is_compiling


class _Thread(threading.local):
    is_stepping = False


_thread = _Thread()


def _parameters_of(optimiser: Optimizer) -> list[Tensor]:
    return [each for group in optimiser.param_groups for each in group["params"]]


def _device_of(parameters: Iterable[Tensor]) -> Device | None:
    """Where a model of ours is being trained, if they are there too."""
    places = set()
    for each in parameters:
        if isinstance(each, OffloadedTensor):
            return each._weight.model.device
        places.add(each.device)
    devices = (each for each in open_devices() if each.torch_device in places)
    return next((d for d in devices if any(model.has_trained for model in models_on(d))), None)


def _note_state(optimiser: Optimizer, device: Device) -> None:
    states = (each for each in optimiser.state.values() if isinstance(each, dict))
    training_on(device).note_state(value for state in states for value in state.values())


# ---- Any optimiser ----


def _state_bytes(optimiser: Optimizer, group: dict[str, Any], parameter: Tensor) -> int:
    """The least that its first step makes, where we can tell."""
    if optimiser.state.get(parameter) or not parameter.requires_grad:
        return 0
    if isinstance(optimiser, (torch.optim.Adam, torch.optim.NAdam, torch.optim.RAdam)):
        return (2 + bool(group.get("amsgrad"))) * parameter.nbytes
    is_sgd = isinstance(optimiser, torch.optim.SGD)
    return parameter.nbytes if is_sgd and group["momentum"] else 0


def _needs(optimiser: Optimizer) -> list[tuple[Tensor, int]]:
    groups = optimiser.param_groups
    return [(each, _state_bytes(optimiser, g, each)) for g in groups for each in g["params"]]


@never_compiled
def _add_group(
    stock: Callable[..., None], optimiser: Optimizer, /, *args: Any, **kwargs: Any
) -> None:
    stock(optimiser, *args, **kwargs)
    ours = (each for each in _parameters_of(optimiser) if isinstance(each, OffloadedTensor))
    if device := _device_of(ours):
        training_on(device).has_optimiser = True
        training_on(device).follow(_parameters_of(optimiser))
        fitting.warn_if_too_large(device, _needs(optimiser))


@never_compiled
def _begin_step(optimiser: Optimizer) -> None:
    if (device := _device_of(_parameters_of(optimiser))) and not device.is_capturing():
        training_on(device).give_up_transfers()
        fitting.check(device, [pair for pair in _needs(optimiser) if pair[0].grad is not None])
        device.library.aimdo_thread_linger()
        _thread.is_stepping = True


@never_compiled
def _end_step(optimiser: Optimizer) -> None:
    _thread.is_stepping = False
    if device := _device_of(_parameters_of(optimiser)):
        _note_state(optimiser, device)
        training_on(device).after_step()


def _unless_compiling(action: Callable[[Optimizer], None]) -> Callable[..., None]:
    return starts_no_graph(lambda optimiser, *_: None if _is_compiling() else action(optimiser))


@functools.cache
def watch_steps() -> None:
    register_optimizer_step_pre_hook(_unless_compiling(_begin_step))
    register_optimizer_step_post_hook(_unless_compiling(_end_step))


def _in_ram_if_short(device: Device, geometry: Tensor) -> Tensor | None:
    """An empty tensor like that one, for an optimiser's state. None if it is to be in VRAM."""
    training, size = training_on(device), geometry.untyped_storage().nbytes()
    if size < MIN_BYTES or training.has_room_for_state(size):
        return None
    if (storage := training.allocate_in_ram(size)) is None:
        return None
    empty = torch.empty(0, dtype=geometry.dtype, device=device.torch_device)
    return empty.set_(storage, 0, geometry.shape, geometry.stride())


def _zeros_like(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """State that has no room begins in RAM, or it would first push every weight out."""
    model = args[0]._weight.model
    is_state = _thread.is_stepping and not model.calls and internals.graph_task_id() < 0
    if is_state and kwargs.get("device") in (None, args[0].device) and not kwargs.get("pin_memory"):
        geometry = func(geometry_of(args[0], args[0]._weight.size), **kwargs | {"device": "meta"})
        if is_dense(geometry) and (state := _in_ram_if_short(model.device, geometry)) is not None:
            return state.zero_()
    return like(func, args, kwargs)


SPECIAL_OPERATORS["aten::zeros_like"] = _zeros_like


@never_compiled
def _load_state(
    stock: Callable[..., Any], optimiser: Optimizer, /, *args: Any, **kwargs: Any
) -> Any:
    if not (device := _device_of(_parameters_of(optimiser))):
        return stock(optimiser, *args, **kwargs)
    device.library.aimdo_thread_linger()
    result = stock(optimiser, *args, **kwargs)
    _note_state(optimiser, device)
    return result


@never_compiled
def _load_tensor(stock: Callable[..., Any], parameter: Any, value: Any, /, *args: Any) -> Any:
    """One of the state, on its way to its parameter's device."""
    loaded = stock(parameter, value, *args)
    if not isinstance(parameter, OffloadedTensor) or loaded is value or not is_dense(loaded):
        return loaded
    state = _in_ram_if_short(
        parameter._weight.model.device, torch.empty_like(loaded, device="meta")
    )
    return loaded if state is None else state.copy_(loaded)


@never_compiled
def _load_file(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """It puts the state where it was saved from, so that may have to overflow."""
    for device in open_devices():
        if models_on(device) and training_on(device).has_optimiser:
            device.library.aimdo_thread_linger()
    return stock(*args, **kwargs)


@never_compiled
def _swap_tensors(stock: Callable[..., None], /, t1: Tensor, t2: Tensor) -> None:
    """It refuses a tensor that has a weak reference, as those have that training follows."""
    if t1 is t2 and isinstance(t1, OffloadedTensor):  # parametrising does that to a subclass
        return
    for tensor in filter(weakref.getweakrefcount, (t1, t2)):
        for device in filter(models_on, open_devices()):
            training_on(device).forget(tensor)
    stock(t1, t2)


# ---- torch's own ----


@never_compiled
def _step_in_parts(by_elements: bool, stock: Any, args: Any, kwargs: dict[str, Any]) -> None:
    parameters = args[0] if args and isinstance(args[0], list) else []
    device = _device_of(parameters)
    is_usual = not (torch.is_grad_enabled() or internals.dispatch_mode_count())
    is_simple = len(set(map(id, parameters))) == len(parameters)
    if not (device and is_usual and is_simple) or device.is_capturing():
        stock(*args, **kwargs)
        return
    if any(each.device != device.torch_device for each in parameters):  # it chooses by all of them
        stock(*args, **kwargs)
        return
    given = dict(enumerate(args)) | kwargs
    keys = [
        key for key, each in given.items() if type(each) is list and len(each) == len(parameters)
    ]

    def call(lists: Lists) -> None:
        part = given | dict(zip(keys, lists, strict=True))
        stock(*(part[at] for at in range(len(args))), **{name: part[name] for name in kwargs})

    room = training_on(device).room
    device.library.aimdo_thread_linger()
    with interception.unseen():
        unscales = kwargs.get("grad_scale") is not None  # and leaves their versions as they were
        lists = [given[key] for key in keys]
        Step(room, call, lists, by_elements=by_elements, writes_gradients=unscales).run()


@starts_no_graph
def _step(by_elements: bool, stock: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    if _is_compiling():
        stock(*args, **kwargs)
    else:
        _step_in_parts(by_elements, stock, args, kwargs)


PATCHES = (
    *(Patch(f"torch.optim.{name}:{name}", functools.partial(_step, True)) for name in _BY_ELEMENTS),
    *(Patch(target, functools.partial(_step, False)) for target in internals.MATRIX_OPTIMISERS),
    Patch("torch.optim.optimizer:Optimizer.add_param_group", _add_group),
    Patch("torch.optim.optimizer:Optimizer.load_state_dict", _load_state),
    Patch(internals.LOAD_OPTIMISER_TENSOR, _load_tensor),
    Patch("torch:load", _load_file),
    Patch("torch.utils:swap_tensors", _swap_tensors),
)
