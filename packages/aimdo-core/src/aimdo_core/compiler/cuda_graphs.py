"""torch.cuda.CUDAGraph, on which all of torch's ways to capture are built, for every vendor."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from aimdo_core.base.interrupts import then_always
from aimdo_core.base.patching import Patch
from aimdo_core.device.registry import open_devices
from aimdo_core.engine.model import models_on
from aimdo_core.torch_compat.compile_guards import never_compiled
from aimdo_core.weights.graph import Graph

Method = Callable[..., Any]

_graphs = weakref.WeakKeyDictionary[object, Graph]()
# These read no weight. They only keep the room for their own tensors until their first replay.
_unlaunched = weakref.WeakKeyDictionary[object, Graph]()


@never_compiled
def _begin(begin: Method, captured: object, /, *args: Any, **kwargs: Any) -> Any:
    devices = [each for each in open_devices() if models_on(each)]
    device = next((each for each in devices if each.runtime.is_current(each.ordinal)), None)
    if not device or captured in _graphs:  # torch refuses a second capture
        return begin(captured, *args, **kwargs)
    graph = _graphs[captured] = Graph(device)
    try:
        graph.begin_recording()
        return begin(captured, *args, **kwargs)
    except BaseException:
        _graphs.pop(captured).end_recording()
        raise


@never_compiled
def _end(end: Method, captured: object, /) -> Any:
    graph = _graphs.get(captured)

    def run() -> Any:
        try:
            if graph:
                graph.before_end()
        finally:
            result = end(captured)
        return result

    def end_recording() -> None:
        if graph and not graph.end_recording():
            _unlaunched[captured] = _graphs.pop(captured, graph)

    return then_always(run, end_recording)


@never_compiled
def _replay(replay: Method, captured: object, /) -> Any:
    if graph := _graphs.get(captured):
        return graph.launch(functools.partial(replay, captured))
    if graph := _unlaunched.pop(captured, None):
        graph.close()
    return replay(captured)


@never_compiled
def _reset(reset: Method, captured: object, /) -> Any:
    reset(captured)
    if graph := _graphs.pop(captured, None) or _unlaunched.pop(captured, None):
        graph.end_recording()
        graph.close()


_REQUIRED = (
    "a CUDA graph may replay with weights that have moved, and give wrong results: capture none "
    "of an offloaded model, or update aimdo"
)
PATCHES = (
    Patch("torch.cuda:CUDAGraph.capture_begin", _begin, _REQUIRED),
    Patch("torch.cuda:CUDAGraph.capture_end", _end, _REQUIRED),
    Patch("torch.cuda:CUDAGraph.capture_end_pre", _end),  # torch 2.14 can end a capture with it
    Patch("torch.cuda:CUDAGraph.replay", _replay, _REQUIRED),
    Patch("torch.cuda:CUDAGraph.reset", _reset, _REQUIRED),
)
