"""Code in the form that the compiler generates for a GPU, which it never does for the simulator."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import aimdo
from aimdo_core.compiler import inductor
from support.models import plain_and_offloaded

GENERATED = """
add = async_compile.triton()

def partition_0(args):
    weight, out = args
    weight = copy_if_misaligned(weight)
    add.run(reinterpret_tensor(weight, (4,), (2,), 8), out, stream=0)
    return (out,)

class Runner:
    partitions = [partition_0]

    def call(self, args):
        return self.partitions[0](args)

runner = Runner()
"""


class Add:
    def run(self, source, target, stream):
        assert {type(source), type(target)} <= {torch.Tensor, nn.Parameter}
        assert source.data_ptr() % 16 == 0
        target[: len(source)] += source


def copy_if_misaligned(tensor):
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def compiled(written=()):
    names = {
        "async_compile": SimpleNamespace(triton=Add),
        "copy_if_misaligned": copy_if_misaligned,
        "reinterpret_tensor": lambda t, *view: t.as_strided(
            *view[:2], t.storage_offset() + view[2]
        ),
    }
    exec(GENERATED, names)
    graph = SimpleNamespace(
        current_callable=names["runner"].call, source_code=GENERATED, mutated_input_idxs=written
    )
    inductor._accept_offloaded(lambda graph: None, graph)
    return graph.current_callable


@pytest.fixture
def pair(card):
    pair = plain_and_offloaded(nn.Linear(256, 256).requires_grad_(False), card)
    yield pair
    aimdo.restore(pair[1])


@pytest.mark.parametrize("start", [0, 1, 4])
def test_kernel_gets_plain_aligned_memory(card, pair, start):
    call = compiled()
    results = [
        call([each.weight.view(-1)[start:], torch.ones(4, device=card.device)])[0] for each in pair
    ]
    assert torch.equal(*results)
    assert card.context.transfers().lease_count == 0


def test_kernel_follows_a_weight_that_gets_other_data(card, pair):
    call, results = compiled(), []
    for each in pair:
        call([each.weight, torch.ones(4, device=card.device)])
        each.weight.data = each.weight * 3
        results += call([each.weight, torch.ones(4, device=card.device)])
    assert torch.equal(*results)


def test_kernel_that_writes_to_a_weight_changes_it(card, pair):
    call = compiled(written=[1])
    for each in pair:
        call([torch.arange(32.0, device=card.device), each.weight.view(-1)])
    assert torch.equal(pair[1].weight, pair[0].weight)


def test_kernel_that_fails_holds_nothing(card, pair):
    with pytest.raises(RuntimeError, match="size"):
        compiled()([pair[1].weight, torch.ones(3, device=card.device)])
    assert card.context.transfers().lease_count == 0
