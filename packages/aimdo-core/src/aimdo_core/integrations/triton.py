"""Triton's launches, whose code shows which pointers they only read.

Any other raw pointer to a weight is watched for writes, at the cost of a copy and a wait.
"""

import functools
import re
from collections.abc import Callable, Hashable
from typing import Any

import torch

from aimdo_core.base.patching import Patch
from aimdo_core.spilling import interception, operators, spiller
from aimdo_core.tensor.offloaded import OffloadedTensor
from aimdo_core.torch_compat.compile_guards import never_compiled
from aimdo_core.weights.pointers import launch

_READS = {"tt.load", "tt.descriptor_load", "tt.descriptor_gather"}
_DERIVES = {
    *("tt.addptr", "tt.advance", "tt.bitcast", "tt.broadcast", "tt.expand_dims", "tt.reshape"),
    *("tt.make_tensor_descriptor", "tt.make_tensor_ptr", "tt.splat", "tt.trans", "arith.select"),
}
_VALUE = r"%[\w$.#-]+"
_OPERATION = re.compile(rf'( *)(?:({_VALUE})(:\d+)? = )?"?([\w.]*)(.*)')
_PLAIN = {bool, int, float, str, type(None)}
_MAX_KNOWN = 4096

# Asking Triton which code a call will run takes the host as long as the launch.
_known: dict[Hashable, set[str]] = {}


@functools.lru_cache(1024)
def only_read_in(code: str) -> list[bool]:
    """For each pointer that a kernel takes, given its TTIR. What is not understood may write."""
    head, _, body = code.partition("tt.func public")[2].partition("\n")
    flows: dict[str, set[str]] = {}  # from a value to those that are made of it
    unsafe: set[str] = set()
    regions: dict[int, list[list[str]]] = {}  # by depth: where each value that is yielded goes
    for line in body.splitlines():
        indent, result, count, name, rest = _OPERATION.match(line).groups()  # type: ignore[union-attr]
        operands, depth = re.findall(_VALUE, rest), len(indent)
        results = [f"{result}#{at}" for at in range(int(count[1:]))] if count else [result]
        edges: list[tuple[str, list[str]]] = []
        if name in _DERIVES and result:
            edges = [(operand, results) for operand in operands]
        elif name == "scf.for":
            pairs = re.findall(rf"({_VALUE}) = ({_VALUE})", rest.partition("iter_args")[2])
            regions[depth] = [
                [inner, outer] for (inner, _), outer in zip(pairs, results, strict=False)
            ]
            edges = list(zip((first for _, first in pairs), regions[depth], strict=True))
        elif name == "scf.if":
            regions[depth] = [[each] for each in results if each]
        elif name == "scf.yield" and len(regions.get(depth - 2, ())) == len(operands):
            edges = list(zip(operands, regions[depth - 2], strict=True))
        elif name not in _READS:
            unsafe.update(operands)
            if name:
                regions.pop(depth, None)
        for operand, made in edges:
            flows.setdefault(operand, set()).update(made)

    def is_safe(pointer: str) -> bool:
        reached, waiting = {pointer}, [pointer]
        while waiting:
            new = flows.get(waiting.pop(), set()) - reached
            reached |= new
            waiting += new
        return reached.isdisjoint(unsafe)

    return list(map(is_safe, re.findall(rf"({_VALUE}): !tt\.ptr", head)))


def _names_only_read(compiled: Any) -> set[str]:
    kinds = getattr(getattr(compiled, "src", None), "signature", {})
    if not kinds or not all(isinstance(kind, str) and "<" not in kind for kind in kinds.values()):
        return set()  # a tuple or a descriptor becomes several arguments
    names = [name for name, kind in kinds.items() if kind.startswith("*")]
    verdicts = only_read_in(compiled.asm.get("ttir", ""))
    pairs = zip(names, verdicts, strict=True) if len(names) == len(verdicts) else ()
    return {name for name, is_safe in pairs if is_safe}


def _specialisation(kernel: Any, given: dict[str, Any]) -> Hashable | None:
    """All that a call's code can depend on. None if it has an argument that we cannot compare."""
    parts: list[object] = [kernel]
    for name, value in given.items():
        if isinstance(value, torch.Tensor):
            parts.append((name, value.dtype))
        elif type(value) in _PLAIN:
            parts.append((name, type(value), value))
        elif name != "grid":
            return None
    return tuple(parts)


@never_compiled
def _run(stock: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    if interception.is_on():
        again = functools.partial(_run, stock, kernel)
        return spiller.launch(operators.kernel_named(str(id(kernel))), again, *args, **kwargs)
    if not any(isinstance(each, OffloadedTensor) for each in (*args, *kwargs.values())):
        return stock(kernel, *args, **kwargs)
    given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    weights = {name: t._weight for name, t in given.items() if isinstance(t, OffloadedTensor)}
    outer = launch.only_read
    try:
        launch.only_read = all_of_them = set(weights.values())
        key = _specialisation(kernel, given)
        if key is None or (safe := _known.get(key)) is None:
            if len(_known) >= _MAX_KNOWN:
                _known.clear()
            warmed_up = stock(kernel, *args, **kwargs | {"warmup": True})
            safe = _known[key] = _names_only_read(warmed_up)
        all_of_them -= {weight for name, weight in weights.items() if name not in safe}
        return stock(kernel, *args, **kwargs)
    finally:
        launch.only_read = outer


PATCHES = (Patch("triton.runtime.jit:JITFunction.run", _run),)
