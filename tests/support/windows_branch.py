"""Loads models as transformers does on Windows, and measures the private memory that it takes."""

import itertools
import sys
from functools import partial
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM, modeling_utils

import aimdo

from .private_memory import growth_during

MIB = 1 << 20
_SIZES = {"hidden_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
# Of 1 MiB a tensor. Real ones are larger, and Wine's heap keeps some of those under 512 KiB.
_EXPERTS = {"moe_intermediate_size": 1024, "num_experts": 4, "num_experts_per_tok": 2}
KINDS = {"llama": {"intermediate_size": 4096}, "qwen3_moe": _EXPERTS}
LAYOUTS = {"single": "1GB", "sharded": "50MB"}
CASES, LAYERS = list(itertools.product(KINDS, LAYOUTS)), 24  # of 13.5 MiB each
if sys.platform == "win32":  # Wine's heap keeps about 10 MiB of what was freed
    CASES, LAYERS = [("llama", "single"), ("qwen3_moe", "sharded")], 48


class WindowsSys:
    """For `transformers.modeling_utils.sys`."""

    platform = "win32"

    def __getattr__(self, name):
        return getattr(sys, name)


def build(kind, layers):
    """Drawing a random number for every weight would take longer than all the rest."""
    options = _SIZES | KINDS[kind] | {"num_hidden_layers": layers, "vocab_size": 4096}
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(kind, **options)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    noise = (torch.randn(5 * MIB) / 16).bfloat16()
    for index, each in enumerate(model.to_empty(device="cpu").parameters()):
        each.data.view(-1).copy_(noise[index * 13 :][: each.numel()])
    return model


def moved(model, device):
    """The simulator's device is the CPU, where moving would leave it as the library aligned it."""
    return model._apply(lambda each: each.to(device, copy=True))


@torch.no_grad()
def logits_of(model, device):
    return model(torch.tensor([[5, 6, 7, 90]], device=device)).logits


def write(folder, device):
    """Each model, and what it gives without aimdo."""
    for kind, layout in CASES:
        here = folder / f"{kind} {layout}"
        build(kind, 1).save_pretrained(here / "small")
        build(kind, LAYERS).save_pretrained(here, max_shard_size=LAYOUTS[layout])
        plain = moved(AutoModelForCausalLM.from_pretrained(here), device)
        torch.save(logits_of(plain, device), here / "logits")


def measure(folder):
    """In a process that has no freed memory to use again. Returns whether all is within limits."""
    modeling_utils.sys, verdicts = WindowsSys(), []
    aimdo.configure(vram_limit="128MiB")
    folders = sorted(path.parent for path in folder.glob("*/logits"))
    for here in folders:
        aimdo.load(AutoModelForCausalLM, here / "small")  # for what it imports
    cases, models = [*((here, {}) for here in folders), (folders[0], {"disable_mmap": True})], []
    for here, options in cases:
        load = partial(aimdo.load, AutoModelForCausalLM, here, **options)
        model, peak, after = growth_during(load)
        models.append(model)
        size = sum(each.nbytes for each in model.parameters())
        shares = (f"{each / size:.1%}" for each in (*peak, *after))
        text = "peak RAM {}, commit {}; afterwards RAM {}, commit {}".format(*shares)
        print(f"{here.name} {options}, {size // MIB} MiB: {text}")
        verdicts += [max(peak) < size / 4, after.ram < size / 20]
    for (here, _), model in zip(cases, models, strict=True):
        expected = torch.load(here / "logits")
        assert expected.isfinite().all()
        assert all(torch.equal(logits_of(model, model.device), expected) for _ in range(2))
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not measure(Path(sys.argv[1])))
