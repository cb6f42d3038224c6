"""transformers' pipelines, its loader, and its operators for experts."""

import os
from collections.abc import Callable
from typing import Any

import torch

from aimdo_core.base.interrupts import Result, then_always
from aimdo_core.base.patching import Patch, skip
from aimdo_core.modules.targets import is_task_pipeline
from aimdo_core.tensor.operators import Slicing
from aimdo_core.tensor.special import SPECIAL_OPERATORS

MODELS = "transformers.modeling_utils"

for _name in ("grouped_mm_fallback", "grouped_mm_fallback_backward"):
    SPECIAL_OPERATORS[f"transformers::{_name}"] = Slicing(1, (2, "offs"), grouped=True)


def send_inputs_to(target: object, device: torch.device) -> None:
    """A Pipeline keeps its own note of where its model is."""
    if is_task_pipeline(target):
        vars(target)["device"] = device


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


def redirecting(load: Callable[..., Any]) -> list[Patch]:
    return [Patch(f"{MODELS}:PreTrainedModel.from_pretrained", load)]
