"""Instance `forward`s, chiefly the one that marks a model's passes.

Module hooks would be the usual way, but their mere presence turns torch's fused paths off. None
of this is needed for correctness: without it, the offloaded tensors still serve every operator.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from aimdo_core.base.errors import AimdoError, UsageError
from aimdo_core.base.interrupts import then_always
from aimdo_core.engine.model import Model
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.compile_guards import never_compiled, starts_no_graph
from aimdo_core.training import training
from aimdo_core.weights.leasing import abandon_thread
from aimdo_core.weights.materialising import close_outside_layers

from .casts import settle_casts
from .computed_weights import release_computed
from .records import Root, root_of

Forward = Callable[..., Any]
NO_TORCHSCRIPT = (
    "TorchScript would save an offloaded model without its weights: call aimdo.restore(model) and "
    "move it to its device first, or use torch.compile"
)

_is_compiling = torch.compiler.is_dynamo_compiling
_is_tracing = internals.is_jit_tracing
_root_of = never_compiled(root_of)


@never_compiled
def _leave_call(model: Model, outermost: bool, caching: bool) -> None:
    torch.set_autocast_cache_enabled(caching)
    if outermost:
        release_computed()
        close_outside_layers()
        then_always(model.leave_call, lambda: training.after_call(model))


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
    if outermost:
        model.explain_failure(error)


@never_compiled
def _enter_call(module: nn.Module, root: Root, inputs: tuple[Any, ...]) -> None:
    if _is_tracing():
        raise UsageError(NO_TORCHSCRIPT)
    close_outside_layers()
    settle_casts()
    with root.model.lock:  # `restore` may be under way
        if root.fingerprint and root.fingerprint.seems_outdated(root.model):
            root.take_in_replacements(module, False)
        tensors = [each for each in inputs if isinstance(each, Tensor)]
        if torch.is_grad_enabled() and root.fingerprint:
            training.before_call(root.model, root.fingerprint.list_trained(), tensors)
        root.model.enter_call(sum(each.numel() for each in tensors))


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
