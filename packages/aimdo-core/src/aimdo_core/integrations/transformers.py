"""transformers' pipelines, its loader, and its operators for experts."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from aimdo_core.base.patching import guard, when_loaded
from aimdo_core.modules.targets import is_task_pipeline
from aimdo_core.tensor.operators import SLICINGS, Slicing

from .temporary import Change, Variable, without_effect

MODELS = "transformers.modeling_utils"

for _name in ("grouped_mm_fallback", "grouped_mm_fallback_backward"):
    SLICINGS[f"transformers::{_name}"] = Slicing(1, (2, "offs"), grouped=True)


def send_inputs_to(target: object, device: torch.device) -> None:
    """A Pipeline keeps its own note of where its model is."""
    if is_task_pipeline(target):
        vars(target)["device"] = device


def loader_patches() -> list[Change]:
    """For the length of a load. Its threads would put tensors on the device faster than we take
    them off, and it would first allocate room there for the whole model."""
    # Spelled as nobody would, so that it shows if the loader sets the variable too.
    patches: list[Change] = [Variable("HF_DEACTIVATE_ASYNC_LOAD", "tRUE")]
    if "transformers" in sys.modules:
        patches += without_effect(importlib.import_module(MODELS), "caching_allocator_warmup")
    return patches


def guard_loaders(load: Callable[..., Any]) -> None:
    when_loaded(MODELS, lambda models: guard(models.PreTrainedModel, "from_pretrained", load))
