"""transformers' pipelines, its loader, its growing cache, and its operators for experts."""

import os
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from aimdo_core.base.interrupts import Result, then_always
from aimdo_core.base.patching import Patch, skip
from aimdo_core.modules.targets import is_task_pipeline
from aimdo_core.spilling import caches, interception
from aimdo_core.tensor.operators import Slicing
from aimdo_core.tensor.special import SPECIAL_OPERATORS
from aimdo_core.torch_compat.compile_guards import starts_no_graph

from .device_maps import DEVICE_MAP
from .takeover import is_ours

MODELS = "transformers.modeling_utils"

for _name in ("grouped_mm_fallback", "grouped_mm_fallback_backward"):
    SPECIAL_OPERATORS[f"transformers::{_name}"] = Slicing(1, (2, "offs"), grouped=True)


def send_inputs_to(target: object, device: torch.device) -> None:
    """A Pipeline keeps its own note of where its model is."""
    if is_task_pipeline(target):
        vars(target)["device"] = device


def _make_pipeline(stock: Any, pipeline: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """It refuses a device for a model that has a map, which one that fits would not have."""
    places = vars(model).get(DEVICE_MAP) if is_ours(model) else None
    if places is None or kwargs.get("device") is None:
        return stock(pipeline, model, *args, **kwargs)

    def run() -> Any:
        del vars(model)[DEVICE_MAP]
        return stock(pipeline, model, *args, **kwargs)

    return then_always(run, lambda: vars(model).update({DEVICE_MAP: places}))


_CACHED = ("keys", "values")


@starts_no_graph
def _update_cache(stock: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Attention still gets what `torch.cat` made."""
    if torch.compiler.is_dynamo_compiling() or not interception.is_on():
        return stock(layer, *args, **kwargs)
    held = vars(layer)
    spilled = {name: held[name] for name in _CACHED if caches.is_in_ram(held.get(name))}
    result = stock(layer, *args, **kwargs)
    held.update({name: caches.appended(old, held[name]) for name, old in spilled.items()})
    return result


@starts_no_graph
def _reorder_cache(stock: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() or not interception.is_on():
        return stock(layer, *args, **kwargs)
    held = vars(layer)
    names = [name for name in _CACHED if caches.may_reorder(held.get(name))]
    spilled = {name: caches.Reordering(held[name]) for name in names}
    held.update({name: each.copy for name, each in spilled.items()})
    result = stock(layer, *args, **kwargs)
    held.update({name: each.finish(held[name]) for name, each in spilled.items()})
    return result


PATCHES = (
    Patch("transformers.pipelines.base:Pipeline.__init__", _make_pipeline),
    Patch("transformers.cache_utils:DynamicLayer.update", _update_cache),
    Patch("transformers.cache_utils:CacheLayerMixin.reorder_cache", _reorder_cache),
)

# It would first allocate room on the device for the whole model.
LOADER_PATCHES = [Patch(f"{MODELS}:caching_allocator_warmup", skip)]
# Spelled as nobody would, so that it shows if the loader sets the variable too.
_ONE_THREAD, _OURS = "HF_DEACTIVATE_ASYNC_LOAD", "tRUE"


def on_one_thread(loader: Callable[[], Result]) -> Result:
    """Its threads would put tensors on the device faster than we take them off."""
    before = os.getenv(_ONE_THREAD)

    def run() -> Result:
        os.environ[_ONE_THREAD] = _OURS
        return loader()

    def undo() -> None:
        if os.getenv(_ONE_THREAD) != _OURS:
            return
        if before is None:
            del os.environ[_ONE_THREAD]
        else:
            os.environ[_ONE_THREAD] = before

    return then_always(run, undo)


def unmapped_patches(is_loading: Callable[[], bool]) -> list[Patch]:
    """Under `disable_mmap`, it would read every shard into RAM before it places a weight. With
    these it reads them one at a time, as on Windows, and still maps nothing."""
    thread = threading.local()

    def load(stock: Any, *args: Any, **kwargs: Any) -> Any:
        configs = [each for each in args if getattr(each, "disable_mmap", None) is True]
        # That came with `backend`, in safetensors 0.8.
        has_pread = hasattr(sys.modules["safetensors"].safe_open, "get_tensors")
        if not (configs and has_pread and is_loading()):
            return stock(*args, **kwargs)
        given = (replace(each, disable_mmap=False) if each is configs[0] else each for each in args)
        try:
            thread.must_not_map = True
            return stock(*given, **kwargs)
        finally:
            thread.must_not_map = False

    def safe_open(stock: Any, *args: Any, **kwargs: Any) -> Any:
        forced = {"backend": "pread"} if getattr(thread, "must_not_map", False) else {}
        return stock(*args, **kwargs | forced)

    return [
        Patch(f"{MODELS}:PreTrainedModel._load_pretrained_model", load),
        Patch(f"{MODELS}:safe_open", safe_open),
    ]


def redirecting(load: Callable[..., Any]) -> list[Patch]:
    def from_pretrained(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device_map") == "cuda" and (rank := os.getenv("LOCAL_RANK", "")).isdigit():
            # As transformers reads it. The simulator's ranks share its one device.
            kwargs["device_map"] = int(rank) if torch.cuda.is_available() else "cuda"
        return load(stock, *args, **kwargs)

    return [Patch(f"{MODELS}:PreTrainedModel.from_pretrained", from_pretrained)]
