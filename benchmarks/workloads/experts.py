"""A 19.9 GB mixture whose experts are separate modules, with Zipf routing."""

from collections import Counter
from itertools import islice

import torch
from torch import nn
from torch.nn import functional

import aimdo
from benchmarks.gauges import GB
from benchmarks.workloads.parts import Workload, fill

LAYERS, EXPERTS, CHOSEN = 16, 24, 2
WIDTH, TINY_WIDTH = 2048, 128
ZIPF_EXPONENT = 1.5
# To warm up, and to time.
TOKENS, FEW_TOKENS = (300, 200), (10, 10)


class Expert(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate, self.up = nn.Linear(width, 2 * width, False), nn.Linear(width, 2 * width, False)
        self.down = nn.Linear(2 * width, width, False)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Mixture(nn.Module):
    def __init__(self, layers, width):
        super().__init__()
        dense = (nn.Sequential(*(nn.Linear(width, width) for _ in range(4))) for _ in range(layers))
        self.dense = nn.ModuleList(dense)
        self.experts = nn.ModuleList(Expert(width) for _ in range(layers * EXPERTS))
        self.routed = []

    def forward(self, x, scores):
        for layer, dense in enumerate(self.dense):
            x = functional.rms_norm(x + dense(x), x.shape[-1:])
            # As in real models, the host learns the route from the GPU.
            chosen = [layer * EXPERTS + i for i in scores[layer].topk(CHOSEN).indices.tolist()]
            x = x + sum(self.experts[index](x) for index in chosen)
            self.routed += chosen
        return x


def _draw_inputs(count, layers, width, device):
    generator = torch.Generator().manual_seed(0)
    ranks = torch.stack([torch.randperm(EXPERTS, generator=generator) + 1 for _ in range(layers)])
    noise = torch.empty(count, layers, EXPERTS).exponential_(generator=generator)
    tokens = torch.randn(count, 1, width, generator=generator).to(device, torch.bfloat16)
    return zip(tokens, (ranks**-ZIPF_EXPONENT / noise).to(device), strict=True)


def _size_gb(module):
    return sum(parameter.nbytes for parameter in module.parameters()) / GB


def modules(job):
    layers, width = min(LAYERS, sum(job.depth)), TINY_WIDTH if job.simulated else WIDTH
    warm_up, timed = TOKENS if job.timed else FEW_TOKENS
    inputs, outputs, first = _draw_inputs(warm_up + timed, layers, width, job.device), [], {}
    with torch.device("meta"):
        model = Mixture(layers, width)

    def decode(model, count=timed):
        model.routed.clear()
        outputs.extend(model(x, scores).cpu() for x, scores in islice(inputs, count))
        return torch.stack(outputs)

    def learn(model):
        decode(model, 1)
        first["gb"] = aimdo.stats().uploaded_bytes / GB
        decode(model, warm_up - 1)

    def beside_other_choices(model, timer, figures):
        expert_gb, dense_gb = _size_gb(model.experts[0]), _size_gb(model.dense)
        routed_gb = layers * CHOSEN * expert_gb
        staying = max(0, int((figures["resident_gb"] - dense_gb) / expert_gb))
        arbitrary_gb = routed_gb * max(1, len(model.experts) - staying) / len(model.experts)
        rarest = Counter(model.routed).most_common()[staying:]
        return {
            "resident_experts": staying,
            "first_over_used": first["gb"] / (routed_gb + dense_gb),
            "streamed_over_arbitrary": figures["streamed_gb"] / arbitrary_gb,
            "hindsight_gb": sum(count for _, count in rarest) * expert_gb / timed,
        }

    once = {"warm_up_steps": 0, "timed_steps": 1, "passes": timed}
    return Workload(fill(model), decode, set_up=learn, more_figures=beside_other_choices, **once)
