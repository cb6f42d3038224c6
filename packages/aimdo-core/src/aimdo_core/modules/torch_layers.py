"""Fast paths for torch's own layers, which call the operator with no dispatch."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from aimdo_core.backend.native import HAZARD_BEGIN, HAZARD_END, HAZARD_EPOCH
from aimdo_core.base.errors import UsageError
from aimdo_core.engine.tickets import reader
from aimdo_core.tensor.composites import below_own_key, serve_at_own_key
from aimdo_core.tensor.dispatch import this_thread as dispatching
from aimdo_core.tensor.offloaded import OffloadedTensor, plain_at
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.compile_guards import never_compiled
from aimdo_core.weights.leasing import abandon_operation
from aimdo_core.weights.weight import PARAMETER

from .fast_paths import name_of, register, would_be_seen
from .forwards import NO_TORCHSCRIPT, Forward, class_forward

LINEAR, CONVOLUTIONS = "torch.nn.modules.linear:Linear.forward", "torch.nn.modules.conv"

_PARAMETERS = internals.PARAMETERS
_is_compiling = torch.compiler.is_dynamo_compiling
_is_tracing = internals.is_jit_tracing
_ATEN_LINEAR, _stock_linear = torch.ops.aten.linear.default, internals.stock_linear


def _build(
    name: str, builtin: Forward, layer: nn.Module, general: Forward, given: Forward | None
) -> Forward | None:
    """`builtin` is that function of torch.nn.functional, until somebody patches it."""
    method = None if name == "linear" else internals.convolution_of(layer)
    if given or (method and not name_of(method).startswith(f"{CONVOLUTIONS}:")):
        return None
    make = _shared_fast_path if general is class_forward else _fast_path
    return make(type(layer).forward, name, builtin, method and method.__func__, general)


def _fast_path(
    stock: Forward, name: str, builtin: Forward, convolve: Forward | None, general: Forward
) -> Forward:
    """Leases the weight and calls the operator directly, at a fraction of a dispatch's cost.

    Decoding is as fast as the host, so every attribute and call here shows in its tokens/s. That
    is why it does not call `run_leased`.
    """
    functions = vars(functional)

    def leased(module: nn.Module, input: Tensor, tensor: OffloadedTensor, bias: Any) -> Any:
        weight = tensor._weight
        model = weight.model
        if not model.calls and _is_tracing():  # a call has made sure of that already
            raise UsageError(NO_TORCHSCRIPT)
        try:
            lease = weight.try_lease()
            if lease is not None:
                plain = plain_at(tensor, lease.address)
                output = (
                    convolve(module, input, plain, bias)
                    if convolve
                    else builtin(input, plain, bias)
                )
                if reader.words is not None:
                    tensor._ticket = weight.ticket(lease, plain)
                lease.release()
        except BaseException:
            abandon_operation(model.device)
            raise
        if lease is None:
            return general(module, input)
        if model.segments.learning:
            weight.note_work(output.numel() // tensor.shape[0])
        return output

    @never_compiled
    def direct(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or kwargs or len(args) != 1 or type(module).forward is not stock:
            return general(module, *args, **kwargs)
        input = args[0]
        parameters = module.__dict__[_PARAMETERS]
        tensor: Any = parameters.get("weight")
        bias = parameters["bias"] if "bias" in parameters else module.bias  # noqa: SIM401  # slow
        if (
            type(tensor) is not OffloadedTensor
            # A bias that is offloaded too must be leased together with the weight.
            or not (bias is None or type(bias) is nn.Parameter or type(bias) is Tensor)
            or functions[name] is not builtin
            or (
                convolve
                and getattr(internals.convolution_of(module), "__func__", 0) is not convolve
            )
        ):
            return general(module, input)
        if would_be_seen(input, tensor, bias):
            if convolve or general is not class_forward or type(input) is not Tensor:
                return general(module, input)
            return builtin(input, tensor, bias)  # as in training, without looking them up again

        words, epoch, begin, end, model, plain, requires_grad, packed = tensor._ticket
        is_usable = words is reader.words and requires_grad is tensor.requires_grad
        if not (is_usable and model.calls and model.uses_left > 0):
            return leased(module, input, tensor, bias)
        try:
            words[HAZARD_BEGIN], words[HAZARD_END] = begin, end
            is_there = words[HAZARD_EPOCH] == epoch
            if is_there and packed:
                device, (unpack, stream, place) = model.device, packed
                is_there = (
                    stream == device.current_stream()
                    and device.runtime.is_current(device.ordinal)
                    and (workspace := device.workspaces.fill_again(unpack, stream, place))
                )
            if is_there:
                model.uses_left -= 1
                output = (
                    convolve(module, input, plain, bias)
                    if convolve
                    else builtin(input, plain, bias)
                )
                if packed:
                    device.workspaces.give_back(stream, workspace)
                return output
        finally:
            words[HAZARD_END] = 0
        return leased(module, input, tensor, bias)

    return direct


class _Router(nn.Module):
    """Stands for a layer that calls the function itself."""

    def __init__(self, weight: OffloadedTensor) -> None:
        vars(self)[_PARAMETERS] = {"weight": weight, "bias": None}


@never_compiled
def _linear(keys: Any, input: Tensor, tensor: Any, bias: Tensor | None = None) -> Any:
    """For layers that call the function themselves, as routers do. Below, it would come to
    dispatch twice: as a transposition, and as a product."""
    if type(tensor) is OffloadedTensor and tensor._traced_handle is None and bias is None:
        weight = tensor._weight
        model, segment = weight.model, weight.segment
        is_special = segment.is_embedding or segment.slices or weight.role is not PARAMETER
        is_watched = model.segments.learning or dispatching.observer
        if model.calls and not (is_special or is_watched or internals.any_autocast_is_on()):
            output = _bare_linear(_Router(tensor), input)
            if output is not None:
                return output
    return below_own_key(_ATEN_LINEAR, keys, input, tensor, bias)


_bare_linear = _fast_path(_Router.forward, "linear", _stock_linear, None, lambda *_: None)
serve_at_own_key(_ATEN_LINEAR, _linear, with_keys=True)

_shared_fast_path = functools.cache(_fast_path)

register(LINEAR, functools.partial(_build, "linear", internals.stock_linear))
for _name in ("Conv1d", "Conv2d", "Conv3d"):
    _builder = functools.partial(_build, _name.lower(), getattr(torch, _name.lower()))
    register(f"{CONVOLUTIONS}:{_name}.forward", _builder)
