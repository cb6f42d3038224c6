"""Mixtures whose experts are slices of one tensor, read in each way that users' code has."""

import torch
from torch import nn
from torch.nn import functional

import aimdo
from aimdo_core.experts.locked_file import LockedFile
from aimdo_core.modules.inventory import weights_of

from .models import plain_and_offloaded

WIDTH = 128
PROMPT = list(range(16)) * 16


def by_index(x, weight, ids):
    return torch.bmm(weight[ids], x[:, :, None])[:, :, 0]


def by_index_select(x, weight, ids):
    return torch.bmm(weight.index_select(0, ids), x[:, :, None])[:, :, 0]


def by_transposed_index(x, weight, ids):
    return torch.bmm(x[:, None], weight.mT[ids])[:, 0]


def by_loop(x, weight, ids):
    y = x.new_zeros(len(x), weight.shape[1])
    for expert in ids.unique():
        y[ids == expert] = functional.linear(x[ids == expert], weight[expert])
    return y


def by_unbind(x, weight, ids):
    experts = weight.unbind()
    return torch.stack([experts[at] @ row for at, row in zip(ids.tolist(), x, strict=True)])


def by_stack(x, weight, ids):
    return torch.bmm(torch.stack([weight[at] for at in ids.tolist()]), x[:, :, None])[:, :, 0]


def by_groups(x, weight, ids):
    order = ids.argsort(stable=True)
    ends = (ids[:, None] <= torch.arange(len(weight), device=ids.device)).sum(0).int()
    return torch._grouped_mm(x[order], weight.mT, ends)[order.argsort()]


def by_whole(x, weight, ids):
    return torch.einsum("ti,eoi->teo", x, weight)[torch.arange(len(x)), ids]


# On a CPU, grouped products came with torch 2.9.
HAS_GROUPS = torch.__version__ >= "2.9"
WAYS = [by_index, by_index_select, by_transposed_index, by_loop, by_unbind, by_stack]
WAYS += [by_groups] * HAS_GROUPS


class Mixture(nn.Module):
    """Each layer has a dense weight and two stacks, the second with slices half as large."""

    def __init__(self, card, way=by_index, layers=3, experts=16, dtype=torch.bfloat16):
        super().__init__()
        self.way, self.unit = way, card.unit // 4
        self.inner = inner = self.unit // WIDTH // dtype.itemsize

        def weight(*shape):
            return nn.Parameter(torch.randn(shape).mul(shape[-1] ** -0.5).to(dtype))

        self.layers = nn.ModuleList(nn.Module() for _ in range(layers))
        for layer in self.layers:
            layer.dense = weight(inner, WIDTH)
            layer.up, layer.down = weight(experts, 2 * inner, WIDTH), weight(experts, WIDTH, inner)
        self.expert_bytes = 3 * self.unit
        self.requires_grad_(False)

    def forward(self, x, ids):
        for layer, chosen in zip(self.layers, ids, strict=True):
            gate, value = self.way(x, layer.up, chosen).chunk(2, 1)
            inner = gate.tanh() * value + functional.linear(x, layer.dense)
            x = x + self.way(inner, layer.down, chosen)
        return x


def short_of_room(model, card, units=16):
    """A mixture of three layers takes 37."""
    return plain_and_offloaded(model, card, units * card.unit)


def routed(model):
    return sum(bool(weight.segment.cached) for weight in weights_of([model]))


def locked_in_files(model):
    stacks = filter(None, (weight.segment.cached for weight in weights_of([model])))
    return sum(isinstance(each.locked, LockedFile) for each in stacks)


def inputs(model, card, chosen):
    """Every layer routes its vectors to those experts."""
    ids = torch.tensor(chosen, device=card.device)
    x = torch.randn(len(ids), WIDTH, device=card.device).to(model.layers[0].dense.dtype)
    return x, [ids] * len(model.layers)


@torch.no_grad()
def uploaded_by(pair, card, passes):
    """Checks each pass against the plain model's."""
    plain, model = pair
    before = aimdo.stats(model).uploaded_bytes
    for chosen in passes:
        given = inputs(model, card, chosen)
        assert torch.equal(model(*given), plain(*given))
    return aimdo.stats(model).uploaded_bytes - before
