"""Instance `forward`s: one that marks a model's passes, and short cuts for torch's own layers.

Module hooks would be the usual way, but their mere presence turns torch's fused paths off. None
of this is needed for correctness: without it, the offloaded tensors still serve every operator.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from aimdo_core.base.errors import AimdoError
from aimdo_core.engine.leasing import abandon_operation, abandon_thread
from aimdo_core.engine.model import Model
from aimdo_core.tensor.offloaded import OffloadedTensor, plain_at
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.compile_guards import never_compiled, starts_no_graph

Forward = Callable[..., Any]
# Computes a layer's output from its input, a plain tensor for its weight, and its bias.
Kernel = Callable[[Tensor, Tensor, Any], Tensor]

_is_compiling = torch.compiler.is_dynamo_compiling
_grad_is_on = torch.is_grad_enabled
_function_mode_is_on = internals.function_mode_is_on
_dispatch_mode_count = internals.dispatch_mode_count
_is_tracing = internals.is_jit_tracing
_transform_is_on = internals.transform_is_on
_PARAMETERS = internals.PARAMETERS


@never_compiled
def _leave_call(model: Model, outermost: bool, caching: bool) -> None:
    torch.set_autocast_cache_enabled(caching)
    if outermost:
        model.leave_call()


@never_compiled
def _after_failure(model: Model, outermost: bool, caching: bool, error: BaseException) -> None:
    with contextlib.suppress(AimdoError):
        if outermost and not isinstance(error, Exception):
            abandon_thread(model.device)
        _leave_call(model, outermost, caching)  # again, for an interrupt may have cut it short
        if outermost and isinstance(error, torch.OutOfMemoryError):
            model.device.note_out_of_memory()


@never_compiled
def _enter_call(model: Model, inputs: tuple[Any, ...]) -> None:
    model.enter_call(sum(input.numel() for input in inputs if isinstance(input, Tensor)))


def marking_passes(model: Model, forward: Forward) -> Forward:
    @starts_no_graph
    def marked(*args: Any, **kwargs: Any) -> Any:
        if _is_compiling():
            return forward(*args, **kwargs)
        # Autocast would keep a cast copy of every weight. Only gradients can tell that it does not.
        caching = torch.is_autocast_cache_enabled()
        outermost = threading.get_ident() not in model.calls
        try:
            try:
                if outermost:
                    _enter_call(model, (*args, *kwargs.values()))
                torch.set_autocast_cache_enabled(caching and torch.is_grad_enabled())
                return forward(*args, **kwargs)
            finally:
                _leave_call(model, outermost, caching)
        except BaseException as error:
            _after_failure(model, outermost, caching, error)
            raise

    return marked


def compiles_whole(module: nn.Module) -> bool:
    """torch.compile(module) starts a graph above torch's own containers; module.compile() below."""
    code = getattr(type(module).forward, "__code__", None)
    is_torchs = code is not None and code.co_filename.startswith(nn.__path__[0])
    return is_torchs and internals.compiled_call_of(module) is None


def starting_a_graph(forward: Forward) -> Forward:
    return lambda *args, **kwargs: forward(*args, **kwargs)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(input, weight, bias)


def _is_torchs(method: Any, layer: type) -> bool:
    """By its file, since programs patch torch's classes, and wrappers copy a function's name."""
    code = getattr(method, "__code__", None)
    return code is not None and code.co_filename == layer.__init__.__code__.co_filename  # type: ignore[misc]


def kernel_for(module: nn.Module) -> Kernel | None:
    """Only for code that is torch's own: nobody else may see a plain tensor over our memory."""
    forward = type(module).forward
    for layer in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d):
        if isinstance(module, layer) and forward is layer.forward and _is_torchs(forward, layer):
            if isinstance(module, nn.Linear):
                return _linear
            if _is_torchs(internals.convolution_of(module), layer):
                return lambda *operands: internals.convolution_of(module)(*operands)
    return None


def class_forward(module: nn.Module) -> Forward:
    """Looks the method up at each call, because the class may be patched or replaced later."""
    return starts_no_graph(lambda *args, **kwargs: type(module).forward(module, *args, **kwargs))


def short_cut(module: nn.Module, kernel: Kernel, forward: Forward) -> Forward:
    """Leases the weight and calls the operator directly, at a fraction of a dispatch's cost.

    Decoding is as fast as the host, so every attribute and call here shows in its tokens/s.
    Doing without the native calls would halve the cost, but needs a second, lock-free kind of pin.
    """
    stock, attributes = type(module).forward, vars(module)

    @never_compiled
    def direct(*args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or kwargs or len(args) != 1 or type(module).forward is not stock:
            return forward(*args, **kwargs)
        input = args[0]
        parameters = attributes[_PARAMETERS]
        tensor: Any = parameters.get("weight")
        bias = parameters["bias"] if "bias" in parameters else module.bias  # noqa: SIM401  # slow
        if (
            type(tensor) is not OffloadedTensor
            or type(input) is not Tensor
            # A bias that is offloaded too must be leased together with the weight.
            or not (bias is None or type(bias) is nn.Parameter or type(bias) is Tensor)
            or _function_mode_is_on()
            or _dispatch_mode_count()
            or _is_tracing()
            or _transform_is_on()
            or (_grad_is_on() and _would_be_saved(input, tensor, bias))
        ):
            return forward(input)

        weight = tensor._weight
        try:
            lease = weight.try_lease()
            if lease is not None:
                address, requires_grad, plain = tensor._plain
                if address != lease.address or requires_grad is not tensor.requires_grad:
                    plain = plain_at(tensor, lease.address)
                output = (functional.linear if kernel is _linear else kernel)(input, plain, bias)
                lease.release()
        except BaseException:
            abandon_operation(weight.model.device)
            raise
        if lease is None:
            return forward(input)
        if weight.model.learning:
            weight.note_work(output.numel() // tensor.shape[0])
        return output

    return direct


def _would_be_saved(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        input.requires_grad
        or weight.requires_grad
        or (bias is not None and bias.requires_grad)
        or internals.forward_ad_is_on()  # a tangent may require it where its tensor does not
    )
