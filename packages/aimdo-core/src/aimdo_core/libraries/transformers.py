"""transformers' pipelines, and what its loader does to a device."""

import torch

from aimdo_core.modules.targets import is_task_pipeline


def send_inputs_to(target: object, device: torch.device) -> None:
    """A Pipeline keeps its own note of where its model is."""
    if is_task_pipeline(target):
        vars(target)["device"] = device
