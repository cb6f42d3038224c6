"""torch.compile's compiler, which is shown the plain model's graph.

It then makes the plain model's kernels, or finds them in its cache, so the bits are the same.
The Python that it generates to launch them runs on offloaded tensors, with a lease for each launch.
"""

import functools
import re
import sys
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any

import torch

from aimdo_core.base.errors import warn_once
from aimdo_core.base.patching import Patch
from aimdo_core.spilling import interception, operators, spiller
from aimdo_core.tensor.launching import (
    KERNEL_ALIGNMENT,
    launch,
    launch_generated,
    reinterpreted,
    writable,
)
from aimdo_core.tensor.offloaded import OffloadedTensor
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.compile_guards import never_compiled
from aimdo_core.torch_compat.plain_tensors import elements_spanned

from .graph_trees import graphify
from .inductor_gathers import expose_gathers

# With these it generates no Python.
_OTHER_LAUNCHERS = ("cpp_wrapper", "fx_wrapper")
_KERNEL_NAMES = re.compile(r"^(\w+) = async_compile\.", re.MULTILINE)

Call = Callable[[list[Any]], Any]


# ---- Compiling ----


def _compile_as_plain(
    compile: Callable[..., Any], graph: Any, inputs: Sequence[Any], *args: Any, **kwargs: Any
) -> Any:
    if OffloadedTensor not in map(type, inputs) or not internals.compile_context():
        return compile(graph, inputs, *args, **kwargs)
    patches = kwargs.get("config_patches") or {}
    config = sys.modules[internals.INDUCTOR].config.get_config_copy() | patches
    if config.get("freezing") and not torch.is_grad_enabled():
        warn_once(
            "with freezing, the compiler may keep a copy of each offloaded weight on the device, "
            "so the model has to fit: turn that option off"
        )
    if any(map(config.get, _OTHER_LAUNCHERS)):
        warn_once(
            "with cpp_wrapper or fx_wrapper, compiled code copies each offloaded weight as it "
            "uses it, which is slow and may change the last bits of results: turn that option off"
        )
        return compile(graph, inputs, *args, **kwargs)
    placeholders = graph.graph.find_nodes(op="placeholder")
    given = dict(zip(placeholders, inputs, strict=True))
    ours = {node: value for node, value in given.items() if type(value) is OffloadedTensor}
    expose_gathers(graph, ours, config)
    examples = [_plain_example(node.meta) if node in ours else given[node] for node in given]
    return compile(graph, examples, *args, **kwargs)


def _plain_example(notes: dict[str, Any]) -> torch.Tensor:
    """A fake tensor, for the input that the tracer made those notes on. Sizes may be symbols."""
    # Or each call would take its pointer to check the alignment, and so force it into residence.
    notes.setdefault("tensor_dict", {}).setdefault(internals.STATIC_MARK, "unguarded")
    traced = notes["example_value"]
    shape, stride, offset = traced.shape, traced.stride(), traced.storage_offset()
    with internals.tracing_context().fake_mode, torch.inference_mode(False):
        if offset:
            size = offset + elements_spanned(shape, stride)
            memory = torch.empty(size, dtype=traced.dtype, device=traced.device)
            example = memory.as_strided(shape, stride, offset).detach()
        else:
            example = torch.empty_strided(shape, stride, dtype=traced.dtype, device=traced.device)
        return example.requires_grad_(traced.requires_grad)


# ---- Running ----


class _Launching:
    """Generated code calls some kernels, the `run` of others, and products by their names."""

    def __init__(self, target: Any, launcher: Callable[..., Any] = launch) -> None:
        self._target, self._launcher = target, launcher

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._launch(self._target, *args, **kwargs)

    def _launch(self, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not interception.is_on():
            return self._launcher(kernel, *args, **kwargs)
        kind = operators.kernel_named(str(id(kernel)))
        return spiller.launch(kind, functools.partial(self._launcher, kernel), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._target, name)
        if callable(member):
            member = vars(self)[name] = functools.partial(self._launch, member)
        return member


def _reinterpret(stock: Any, tensor: torch.Tensor, size: Any, stride: Any, skip: int = 0) -> Any:
    if type(tensor) is OffloadedTensor:
        return reinterpreted(tensor, size, stride, skip)
    return spiller.launch(operators.VIEW, stock, tensor, size, stride, skip)


def _allocate(stock: Any, size: Any, stride: Any, dtype: torch.dtype) -> Any:
    if not interception.is_on():
        return stock(size, stride, dtype)
    kind = operators.allocation_of(elements_spanned(size, stride) * dtype.itemsize)
    return spiller.launch(kind, stock, size, stride, dtype)


def _align(stock: Any, tensor: torch.Tensor) -> Any:
    if type(tensor) is not OffloadedTensor:
        return stock(tensor)
    if tensor.storage_offset() * tensor.element_size() % KERNEL_ALIGNMENT == 0:
        return tensor
    return torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    ).copy_(tensor)


# Besides kernels, these reach a tensor's memory without dispatch, or are slow with it.
_HELPERS: dict[str, Callable[[Any], Any]] = {
    "extern_kernels": _Launching,
    "reinterpret_tensor": lambda stock: functools.partial(_reinterpret, stock),
    "copy_if_misaligned": lambda stock: functools.partial(_align, stock),
    "empty_strided_cuda": lambda stock: functools.partial(_allocate, stock),
    "empty_strided_cpu": lambda stock: functools.partial(_allocate, stock),
}


def _leasing_globals(stock: dict[str, Any], source: str) -> dict[str, Any]:
    """For the same code and kernels, which a plain model may be running too."""
    kernels = _KERNEL_NAMES.findall(source)
    ours = stock | {name: _Launching(stock[name], launch_generated) for name in kernels}
    ours |= {name: replace(stock[name]) for name, replace in _HELPERS.items() if name in stock}
    ours |= {
        name: _rebound(value, ours)
        for name, value in stock.items()
        if isinstance(value, FunctionType) and value.__globals__ is stock
    }
    return ours


def _rebound(function: Any, others: dict[str, Any]) -> Call:
    duplicate = FunctionType(function.__code__, others, None, function.__defaults__)
    return (
        MethodType(duplicate, function.__self__) if isinstance(function, MethodType) else duplicate
    )


def _accepting(
    plain: Call, leasing_globals: Callable[[], Any], written: Sequence[int] = ()
) -> Call:
    leasing = functools.cache(lambda: _rebound(plain, leasing_globals()))

    @never_compiled
    def call(inputs: list[Any]) -> Any:
        if OffloadedTensor not in map(type, inputs) and not interception.is_on():
            return plain(inputs)
        for place in written:
            if type(inputs[place]) is OffloadedTensor:
                inputs[place] = writable(inputs[place])
        return leasing()(inputs)

    return call


def _accept_offloaded(finish: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
    """For every graph, since nothing tells a backward one, or one from the cache, from others."""
    plain, source = graph.current_callable, graph.source_code
    stock = getattr(plain, "__globals__", None)
    if stock is not globals():  # or it has been done
        ours = functools.cache(functools.partial(_leasing_globals, stock or {}, source))
        graph.current_callable = _accepting(plain, ours, list(graph.mutated_input_idxs))
        # These are the parts that become CUDA graphs, each by itself.
        runner = getattr(plain, "__self__", None)
        for index, part in enumerate(getattr(runner, "partitions", ())):
            if getattr(part, "__globals__", None) is stock:
                runner.partitions[index] = _accepting(part, ours)  # type: ignore[union-attr]
    finish(graph, *args, **kwargs)


_REQUIRED = (
    "a compiled model may give other results when it is offloaded: run it without torch.compile, "
    "or update aimdo"
)
PATCHES = (
    Patch(f"{internals.INDUCTOR}:CompiledFxGraph.post_compile", _accept_offloaded, _REQUIRED),
    Patch(f"{internals.INDUCTOR}:cudagraphify", graphify, _REQUIRED),
    Patch(f"{internals.INDUCTOR}:compile_fx", _compile_as_plain, _REQUIRED),
)
