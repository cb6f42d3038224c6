"""Instance `forward`s for torch's own layers, which call the operator with no dispatch."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from aimdo_core.backend.native import HAZARD_BEGIN, HAZARD_END, HAZARD_EPOCH
from aimdo_core.base.errors import UsageError
from aimdo_core.engine.tickets import reader
from aimdo_core.tensor.offloaded import OffloadedTensor, plain_at
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.compile_guards import never_compiled
from aimdo_core.weights.leasing import abandon_operation

from .forwards import NO_TORCHSCRIPT, Forward, class_forward

# The function of torch.nn.functional that each layer calls, and what that is until it is patched.
_OPERATORS: dict[type[nn.Module], tuple[str, Forward]] = {
    nn.Linear: ("linear", internals.stock_linear),
    nn.Conv1d: ("conv1d", torch.conv1d),
    nn.Conv2d: ("conv2d", torch.conv2d),
    nn.Conv3d: ("conv3d", torch.conv3d),
}

# Each may know a faster way than an instance `forward` that a library has given a layer.
short_cuts_round: list[Callable[[nn.Module, Forward], Forward | None]] = []

_grad_is_on = torch.is_grad_enabled
_function_mode_is_on = internals.function_mode_is_on
_dispatch_mode_count = internals.dispatch_mode_count
_transform_is_on = internals.transform_is_on
_PARAMETERS = internals.PARAMETERS
_is_compiling = torch.compiler.is_dynamo_compiling
_is_tracing = internals.is_jit_tracing


def is_torchs(method: Any, layer: type) -> bool:
    """By its file, since programs patch torch's classes, and wrappers copy a function's name."""
    code = getattr(method, "__code__", None)
    return code is not None and code.co_filename == layer.__init__.__code__.co_filename  # type: ignore[misc]


def short_cut_for(module: nn.Module) -> Forward | None:
    """Only for code that is torch's own: nobody else may see a plain tensor over our memory."""
    forward = type(module).forward
    for layer, (name, builtin) in _OPERATORS.items():
        if isinstance(module, layer) and forward is layer.forward and is_torchs(forward, layer):
            if layer is nn.Linear:
                return _short_cut(forward, name, builtin, None)
            if is_torchs(method := internals.convolution_of(module), layer):
                return _short_cut(forward, name, builtin, method.__func__)
    return None


@functools.cache
def _short_cut(stock: Forward, name: str, builtin: Forward, convolve: Forward | None) -> Forward:
    """Leases the weight and calls the operator directly, at a fraction of a dispatch's cost.

    Decoding is as fast as the host, so every attribute and call here shows in its tokens/s.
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
            return class_forward(module, input)
        if model.learning:
            weight.note_work(output.numel() // tensor.shape[0])
        return output

    @never_compiled
    def direct(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or kwargs or len(args) != 1 or type(module).forward is not stock:
            return class_forward(module, *args, **kwargs)
        input = args[0]
        parameters = module.__dict__[_PARAMETERS]
        tensor: Any = parameters.get("weight")
        bias = parameters["bias"] if "bias" in parameters else module.bias  # noqa: SIM401  # slow
        if (
            type(tensor) is not OffloadedTensor
            or type(input) is not Tensor
            # A bias that is offloaded too must be leased together with the weight.
            or not (bias is None or type(bias) is nn.Parameter or type(bias) is Tensor)
            or _function_mode_is_on()
            or _dispatch_mode_count()
            or functions[name] is not builtin
            or (
                convolve
                and getattr(internals.convolution_of(module), "__func__", 0) is not convolve
            )
            or _transform_is_on()
            or (_grad_is_on() and would_be_saved(input, tensor, bias))
        ):
            return class_forward(module, input)

        words, epoch, begin, end, model, plain, requires_grad = tensor._ticket
        is_usable = words is reader.words and requires_grad is tensor.requires_grad
        if not (is_usable and model.calls and model.uses_left > 0):
            return leased(module, input, tensor, bias)
        try:
            words[HAZARD_BEGIN], words[HAZARD_END] = begin, end
            if words[HAZARD_EPOCH] == epoch:
                model.uses_left -= 1
                if convolve:
                    return convolve(module, input, plain, bias)
                return builtin(input, plain, bias)
        finally:
            words[HAZARD_END] = 0
        return leased(module, input, tensor, bias)

    return direct


def would_be_saved(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        input.requires_grad
        or weight.requires_grad
        or (bias is not None and bias.requires_grad)
        or internals.forward_ad_is_on()  # a tangent may require it where its tensor does not
    )
