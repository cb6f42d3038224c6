"""Instance `forward`s: one that marks a model's passes, and short cuts for torch's own layers.

Module hooks would be the usual way, but their mere presence turns torch's fused paths off. None
of this is needed for correctness: without it, the offloaded tensors still serve every operator.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from aimdo_core.base.errors import AimdoError, UsageError
from aimdo_core.engine.backing import close_backings, this_thread
from aimdo_core.engine.leasing import abandon_operation, abandon_thread
from aimdo_core.engine.model import Model
from aimdo_core.tensor.offloaded import OffloadedTensor, plain_at
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.compile_guards import never_compiled, starts_no_graph

from .casts import settle_casts
from .records import Root, root_of

Forward = Callable[..., Any]
NO_TORCHSCRIPT = (
    "TorchScript would save an offloaded model without its weights: call aimdo.restore(model) and "
    "move it to its device first, or use torch.compile"
)
# The function of torch.nn.functional that each layer calls, and what that is until it is patched.
_OPERATORS: dict[type[nn.Module], tuple[str, Forward]] = {
    nn.Linear: ("linear", internals.stock_linear),
    nn.Conv1d: ("conv1d", torch.conv1d),
    nn.Conv2d: ("conv2d", torch.conv2d),
    nn.Conv3d: ("conv3d", torch.conv3d),
}

# Each may know a faster way than an instance `forward` that a library has given a layer.
short_cuts_round: list[Callable[[nn.Module, Forward], Forward | None]] = []

_is_compiling = torch.compiler.is_dynamo_compiling
_grad_is_on = torch.is_grad_enabled
_function_mode_is_on = internals.function_mode_is_on
_dispatch_mode_count = internals.dispatch_mode_count
_is_tracing = internals.is_jit_tracing
_transform_is_on = internals.transform_is_on
_PARAMETERS = internals.PARAMETERS
_root_of = never_compiled(root_of)


@never_compiled
def _leave_call(model: Model, outermost: bool, caching: bool) -> None:
    torch.set_autocast_cache_enabled(caching)
    if outermost:
        if this_thread.backings and not this_thread.layers:
            close_backings()
        model.leave_call()


@never_compiled
def _after_failure(model: Model, outermost: bool, caching: bool, error: BaseException) -> None:
    with contextlib.suppress(AimdoError):
        if outermost and not isinstance(error, Exception):
            abandon_thread(model.device)
        _leave_call(model, outermost, caching)  # again, for an interrupt may have cut it short
        # More headroom would not have helped with an error of our own.
        from_torch = isinstance(error, torch.OutOfMemoryError) and not isinstance(error, AimdoError)
        if outermost and from_torch:
            model.device.note_out_of_memory()


@never_compiled
def _enter_call(module: nn.Module, root: Root, inputs: tuple[Any, ...]) -> None:
    if _is_tracing():
        raise UsageError(NO_TORCHSCRIPT)
    if this_thread.backings and not this_thread.layers:
        close_backings()
    settle_casts()
    with root.model.lock:  # `restore` may be under way
        if root.census and root.census.seems_outdated(root.model):
            root.take_in_replacements(module, False)
        root.model.enter_call(sum(input.numel() for input in inputs if isinstance(input, Tensor)))


def marking_passes(forward: Forward) -> Forward:
    @starts_no_graph
    def marked(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling() or not (root := _root_of(module)):
            return forward(module, *args, **kwargs)
        # Autocast would keep a cast copy of every weight. Only gradients can tell that it does not.
        caching, model = torch.is_autocast_cache_enabled(), root.model
        outermost = threading.get_ident() not in model.calls
        try:
            try:
                if outermost:
                    _enter_call(module, root, (*args, *kwargs.values()))
                torch.set_autocast_cache_enabled(caching and torch.is_grad_enabled())
                return forward(module, *args, **kwargs)
            finally:
                _leave_call(model, outermost, caching)
        except BaseException as error:
            _after_failure(model, outermost, caching, error)
            raise

    return marked


def compiles_whole(module: nn.Module) -> bool:
    """torch.compile(module) starts a graph above torch's own containers; module.compile() below."""
    code = getattr(type(module).forward, "__code__", None)
    is_container = code is not None and code.co_filename.startswith(nn.__path__[0])
    return is_container and internals.compiled_call_of(module) is None


def starting_a_graph(forward: Forward) -> Forward:
    return lambda module, /, *args, **kwargs: forward(module, *args, **kwargs)


@starts_no_graph
def class_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Looks the method up at each call, because the class may be patched or replaced later."""
    return type(module).forward(module, *args, **kwargs)


@starts_no_graph
def given_forward(module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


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
            or (_grad_is_on() and _would_be_saved(input, tensor, bias))
        ):
            return class_forward(module, input)
        weight = tensor._weight
        model = weight.model
        if not model.calls and _is_tracing():  # a call has made sure of that already
            raise UsageError(NO_TORCHSCRIPT)

        try:
            lease = weight.try_lease()
            if lease is not None:
                address, requires_grad, plain = tensor._plain
                if address != lease.address or requires_grad is not tensor.requires_grad:
                    plain = plain_at(tensor, lease.address)
                output = (
                    convolve(module, input, plain, bias)
                    if convolve
                    else builtin(input, plain, bias)
                )
                lease.release()
        except BaseException:
            abandon_operation(model.device)
            raise
        if lease is None:
            return class_forward(module, input)
        if model.learning:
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
