"""Gives one architecture its outcome."""

import enum
import gc
import tempfile
import traceback

import torch

import aimdo
from aimdo_core.base.sizes import format_size
from aimdo_core.modules.inventory import weights_of
from aimdo_core.modules.spans import MIN_WEIGHT_BYTES
from support.cards import open_card

from .building import UnfitError, describe, run, tiny_model, vram_limit_for
from .catalogue import ARCHITECTURES

PASSES = 3  # the first uploads, the second page-locks, and the third is the steady state


class Outcome(enum.Enum):
    STREAMS = "streams with equal bits"
    RESIDENT = "equal, but did not stream"
    DIFFERS = "DIFFERS"
    FAILS = "FAILS under aimdo"
    NO_VERDICT = "no plain model to compare with"


def _bits(outputs):
    flat = (each.flatten().clone(memory_format=torch.contiguous_format) for each in outputs)
    forms = [(each.dtype, each.shape) for each in outputs]
    return forms, [each.view(torch.uint8).numpy().tobytes() for each in flat]


def _expected(model_class, folder, inputs, device):
    """The plain model's bits in each pass."""
    torch.default_generator.manual_seed(0)  # a loader draws the weights that it does not find
    model = model_class.from_pretrained(folder).to(device)
    passes = [_bits(run(model, inputs, device)) for _ in range(2)]
    if passes[0] != passes[1]:
        raise UnfitError("it differs from itself")
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.data = weight.data.roll(1, -1).roll(1, 0)
    if _bits(run(model, inputs, device)) == passes[0]:
        raise UnfitError("its outputs do not depend on its matrices")
    return passes[0]


def _compare(model, inputs, device, expected):
    for number in range(1, PASSES + 1):
        before = aimdo.stats(model).uploaded_bytes
        if _bits(run(model, inputs, device)) != expected:
            return Outcome.DIFFERS, f"in pass {number}"
    figures = aimdo.stats(model)
    sent = figures.uploaded_bytes - before
    streams = sent >= MIN_WEIGHT_BYTES  # less is only an embedding's rows
    notes = [f"{format_size(sent)} of {format_size(figures.weight_bytes)} a pass"]
    if figures.kept_bytes:
        notes.append(f"keeps {format_size(figures.kept_bytes)}, such as {figures.kept_names[0]}")
    if in_ram := [weight for weight in weights_of([model]) if weight.is_in_ram]:
        size = format_size(sum(weight.size for weight in in_ram))
        notes.append(f"{size} in RAM, such as {in_ram[0].name}")
    notes.append(f"given {', '.join(inputs)}")
    return Outcome.STREAMS if streams else Outcome.RESIDENT, "; ".join(notes)


def check(name, if_it_dies=lambda outcome: None):
    """An outcome and a note. `if_it_dies` is told what a crash or a hang would mean from now on."""
    if_it_dies(Outcome.FAILS)
    device = open_card().device
    with tempfile.TemporaryDirectory() as folder:
        if_it_dies(Outcome.NO_VERDICT)
        try:
            architecture = ARCHITECTURES[name](name)
            model, inputs = tiny_model(architecture)
            limit = vram_limit_for(model)
            model.save_pretrained(folder)
            del model
            expected = _expected(architecture.model_class, folder, inputs, device)
        except Exception as failure:
            return Outcome.NO_VERDICT, describe(failure)
        if_it_dies(Outcome.FAILS)
        try:
            aimdo.configure(vram_limit=limit)
            torch.default_generator.manual_seed(0)
            return _compare(aimdo.load(architecture.model_class, folder), inputs, device, expected)
        except Exception as failure:
            traceback.print_exc()
            return Outcome.FAILS, describe(failure)
        finally:
            gc.collect()  # or this model would compete with the next
