"""Finds a tiny model of an architecture that runs, on the CPU and without aimdo."""

import copy
from collections.abc import Mapping

import torch
from torch.utils._pytree import tree_map_only

from .inputs import guesses
from .overrides import SETTINGS
from .shrinking import shrunk

MIB = 1 << 20
PAGE_BYTES = 2 * MIB
MOST_BYTES = 400 * MIB


class UnfitError(Exception):
    """The plain model cannot serve for a comparison."""


def vram_limit_for(model):
    """Room for the largest weight, so that it streams. Larger buffers are kept."""
    largest = max(each.nbytes for each in model.parameters())
    return (-(-largest // PAGE_BYTES) + 1) * PAGE_BYTES


def _tensors_in(value, seen):
    if isinstance(value, torch.Tensor):
        yield value
    elif id(value) not in seen and not callable(value):
        seen[id(value)] = value
        if isinstance(value, Mapping):
            value = list(value.values())
        # Caches and distributions hold theirs as attributes.
        parts = (
            value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
        )
        for part in parts:
            yield from _tensors_in(part, seen)


def run(model, inputs, device="cpu"):
    """Every tensor of one pass's output."""
    inputs = tree_map_only(torch.Tensor, lambda each: each.to(device), copy.deepcopy(inputs))
    torch.default_generator.manual_seed(0)
    if torch.device(device).type == "cuda":
        torch.cuda.manual_seed(0)
    with torch.no_grad():
        return [each.to("cpu", copy=True) for each in _tensors_in(model(**inputs), {})]


def _randomise(model):
    """The libraries start gates at zero and some layers near it, which would hide wrong weights."""
    for name, weight in model.named_parameters():
        if not weight.is_floating_point() or not weight.numel():
            continue
        if weight.squeeze().ndim > 1:
            bound = (weight[0].numel() / 2) ** -0.5
            weight.uniform_(-bound, bound)
        elif name.endswith("bias") or not weight.any():
            weight.uniform_(0.05, 0.2)
        else:
            weight.uniform_(0.5, 1)
    for buffer in model.buffers():
        if buffer.is_floating_point() and buffer.ndim > 1 and not buffer.any():
            buffer.uniform_(-1, 1)  # a codebook


def _candidates(architecture, failures):
    """Settings that build a model of a bearable size. Those too small to stream come last."""
    small = []
    for settings in shrunk(architecture.defaults(), SETTINGS.get(architecture.name, {})):
        try:
            with torch.device("meta"):
                model = architecture.build(copy.deepcopy(settings))
            size = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
            if size > MOST_BYTES:
                raise UnfitError(f"it still has {size // MIB} MiB")
            is_small = size < vram_limit_for(model) + PAGE_BYTES
        except Exception as failure:
            failures.append(describe(failure))
            continue
        if is_small:
            small.append(settings)
        else:
            yield settings
    yield from small


@torch.no_grad()
def tiny_model(architecture):
    """A model, and inputs for which its outputs are finite."""
    failures = []
    for settings in _candidates(architecture, failures):
        torch.default_generator.manual_seed(0)
        model = architecture.build(settings).eval()
        _randomise(model)
        for inputs in guesses(architecture, model):
            try:
                outputs = run(model, inputs)
                if any(each.isnan().any() or each.isposinf().any() for each in outputs):
                    raise UnfitError("its outputs are not finite")  # -inf masks a logit
                return model, inputs
            except Exception as failure:
                failures.append(describe(failure))
    reasons = list(dict.fromkeys(failures))[:3]
    raise UnfitError(" | ".join(reasons) or "no guess fits its forward")


def describe(failure):
    words = " ".join(str(failure).split())
    return words if isinstance(failure, UnfitError) else f"{type(failure).__name__}: {words[:160]}"
