"""Qwen3-30B-A3B's shape, with random weights and recorded routing."""

import functools

import accelerate
import torch
from torch import nn
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from benchmarks.workloads.parts import fill

LAYERS = 48
CONFIG = {"head_dim": 128, "num_experts": 128, "eos_token_id": None}
TINY = {"vocab_size": 512, "hidden_size": 128, "moe_intermediate_size": 128, "head_dim": 8}
TOKENS_AT_ONCE = 4


class Int8Experts(nn.Module):
    """With a scale for each row, in plain torch."""

    def __init__(self, codes, layer):
        super().__init__()
        self.codes, self.scales = nn.ParameterList(), nn.ParameterList()
        for each in codes:
            self.codes.append(nn.Parameter(each.roll(layer, 0), requires_grad=False))
            self.scales.append(torch.full((*each.shape[:2], 1), 3e-4, dtype=torch.bfloat16))

    def project(self, which, x, ids):
        return torch.bmm(self.codes[which][ids].to(x.dtype), x) * self.scales[which][ids]

    def apply_to(self, states, ids, shares):
        x, ids = states.repeat_interleave(ids.shape[1], 0)[:, :, None], ids.flatten()
        gate, up = self.project(0, x, ids).chunk(2, 1)
        y = self.project(1, nn.functional.silu(gate) * up, ids)
        return (y.view(*shares.shape, -1) * shares[:, :, None].to(y.dtype)).sum(1)

    def forward(self, *given):
        pieces = zip(*(each.split(TOKENS_AT_ONCE) for each in given), strict=True)
        return torch.cat([self.apply_to(*piece) for piece in pieces])


def build(int8, device, layers, tiny):
    config = Qwen3MoeConfig(**CONFIG | (TINY if tiny else {}), num_hidden_layers=layers)
    with accelerate.init_empty_weights():
        model = Qwen3MoeForCausalLM(config)
    if not int8:
        return fill(model, device)
    blocks, generator = [layer.mlp for layer in model.model.layers], torch.manual_seed(0)
    shapes = (blocks[0].experts.gate_up_proj.shape, blocks[0].experts.down_proj.shape)
    codes = [torch.randint(-127, 128, s, dtype=torch.int8, generator=generator) for s in shapes]
    for block in blocks:
        del block.experts
    fill(model, device)
    for layer, block in enumerate(blocks):
        block.experts = Int8Experts([each.to(device) for each in codes], layer)
    return model


class Driver:
    """Puts recorded choices in place of the routers'. It all stays on the device, for graphs."""

    def __init__(self, model, routing, device):
        self.routing = routing.to(device)
        self.position = torch.zeros((), dtype=torch.int64, device=device)
        for each in (self.routing, self.position):  # or the compiler would capture no graph
            torch._dynamo.mark_static_address(each)
        for index, layer in enumerate(model.model.layers):
            layer.mlp.experts.register_forward_pre_hook(functools.partial(self.choose, index))

    def choose(self, layer, experts, given):
        states, _, shares = given
        if layer == 0:
            places = self.position + torch.arange(len(states), device=self.position.device)
            self.chosen = self.routing[places % len(self.routing)].transpose(0, 1).contiguous()
            self.position += len(states)
        return states, self.chosen[layer], shares
