"""diffusers' FLUX with GGUF Q4_K weights. `python -m aimdo_kernels` times each kernel by itself."""

import torch
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
from gguf import GGMLQuantizationType

from benchmarks.workloads import flux
from benchmarks.workloads.parts import Workload, fill, forward

VALUES, BYTES = 256, 144  # in a block


def _draw_weight(rows, columns, device):
    """Random codes, under scales that give weights of the usual size."""
    blocks = torch.randint(256, (rows, columns // VALUES, BYTES), dtype=torch.uint8, device=device)
    blocks[..., :4] = torch.tensor([1e-4, 7.5e-4], dtype=torch.float16).view(torch.uint8)
    return GGUFParameter(blocks.flatten(1), quant_type=GGMLQuantizationType.Q4_K)


def q4_k(job):
    inputs, model = flux.make_inputs(job.device), flux.build_empty(job.depth, job.simulated)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear) and layer.in_features % VALUES == 0:
            shape = (layer.in_features, layer.out_features)
            quantised = GGUFLinear(*shape, True, torch.bfloat16, "meta")
            quantised.weight = None
            model.set_submodule(name, quantised)
    fill(model)
    torch.manual_seed(0)
    for layer in model.modules():
        if isinstance(layer, GGUFLinear):
            layer.weight = _draw_weight(layer.out_features, layer.in_features, job.device)
    return Workload(model, forward(inputs))
