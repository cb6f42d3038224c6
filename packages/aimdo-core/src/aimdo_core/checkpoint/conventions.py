"""What transformers and diffusers do as they load, told from a model without importing either."""

import re
from collections.abc import Iterator

import torch
from torch import nn

from aimdo_core.torch_compat.internals import loading_rules

# In the order in which each looks for them.
TRANSFORMERS_FILES = ("model.safetensors", "model.safetensors.index.json")
DIFFUSERS_FILES = (
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
)


def is_of(library: str, model: object) -> bool:
    return any(kind.__module__.startswith(f"{library}.") for kind in type(model).__mro__)


def usual_files(model: object) -> tuple[str, ...]:
    if is_of("diffusers", model):
        return DIFFUSERS_FILES + TRANSFORMERS_FILES
    named = getattr(getattr(model, "config", None), "transformers_weights", None)
    return (named,) if isinstance(named, str) else TRANSFORMERS_FILES + DIFFUSERS_FILES


def _library_models(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost ones, whose rules hold for all their parts."""
    if loading_rules(module) is not None:
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from _library_models(child, f"{prefix}{name}.")


def kept_in_float32(module: nn.Module, dtypes: dict[str, torch.dtype]) -> Iterator[str]:
    """Which of these tensors have 16 bits, where the library would give them 32."""
    halves = {name for name, dtype in dtypes.items() if dtype in (torch.float16, torch.bfloat16)}
    for prefix, model in _library_models(module):
        kept, always_kept, _ = loading_rules(model) or ((), (), ())
        by_segment = is_of("diffusers", model)
        for name in sorted(name for name in halves if name.startswith(prefix)):
            inner = name[len(prefix) :]
            if by_segment:
                found = any(segment in kept for segment in inner.split("."))
            else:
                globs = (*always_kept, *(kept if dtypes[name] == torch.float16 else ()))
                found = any(re.search(glob.replace("*", ".*"), inner) for glob in globs)
            if found:
                yield name


def known_leftovers(module: nn.Module) -> list[str]:
    """Patterns of the names that a checkpoint may have to no effect."""
    patterns = [r"num_batches_tracked$"]
    for _, model in _library_models(module):
        patterns += (loading_rules(model) or ((), (), ()))[2]
    return patterns
