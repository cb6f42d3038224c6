"""transformers' pipelines, its loader, and its operators for experts."""

import importlib
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch

from aimdo_core.modules.targets import is_task_pipeline
from aimdo_core.tensor.operators import SLICINGS, Slicing

from .guards import guard, when_loaded, without_effect

MODELS = "transformers.modeling_utils"

for _name in ("grouped_mm_fallback", "grouped_mm_fallback_backward"):
    SLICINGS[f"transformers::{_name}"] = Slicing(1, (2, "offs"), grouped=True)


def send_inputs_to(target: object, device: torch.device) -> None:
    """A Pipeline keeps its own note of where its model is."""
    if is_task_pipeline(target):
        vars(target)["device"] = device


def loader_patches() -> list[AbstractContextManager[object]]:
    """For the length of a load. Its threads would put tensors on the device faster than we take
    them off, and it would first allocate room there for the whole model."""
    patches: list[AbstractContextManager[object]] = [
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")
    ]
    if "transformers" in sys.modules:
        patches += without_effect(importlib.import_module(MODELS), "caching_allocator_warmup")
    return patches


def guard_loaders(load: Callable[..., Any]) -> None:
    when_loaded(MODELS, lambda models: guard(models.PreTrainedModel, "from_pretrained", load))
