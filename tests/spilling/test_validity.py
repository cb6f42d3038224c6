"""A spilled tensor is valid wherever it is read."""

import ctypes
import sys
import threading

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.dlpack import from_dlpack, to_dlpack

import aimdo
from aimdo_core.spilling import interception
from aimdo_core.torch_compat.plain_tensors import bytes_at
from aimdo_core.torch_compat.storage_layout import address_of
from support.spilling import WIDTH, Skips, agree, in_ram, on_small_card, random_input

pytestmark = [pytest.mark.spills, pytest.mark.usefixtures("no_gradients")]


def through_pointer(address, like):
    return bytes_at(address, like.nbytes, like.device).view(like.dtype).view_as(like)


def test_native_code_reads_and_writes_it_in_ram(card):
    x = random_input(card)
    spilled = []

    def visit(kept):
        spilled.append(sum(in_ram(card, each) for each in kept))
        for each in kept:
            through_pointer(address_of(each.untyped_storage()), each).mul_(3)

    agree(card, x, Skips(visit=visit))
    assert min(spilled[1:]) >= 4


def test_views_follow_it(card):
    x = random_input(card)
    views, spilled = [], []

    def each(kept):
        views.append(kept[-1][1::2].t())
        views[0].add_(1)
        views[len(kept) // 2].neg_()

    def visit(kept):
        spilled.append(sum(in_ram(card, each) for each in views))
        views.clear()

    agree(card, x, Skips(visit=visit), each=each)
    assert spilled[-1] >= 4


@pytest.mark.parametrize("how", ["tensor", "storage", "dlpack"])
def test_pointer_that_was_taken_before_stays_valid(card, how):
    x = random_input(card)
    held = []

    def each(kept):
        first = kept[0]
        if len(kept) == 1 and how == "dlpack":
            held[:] = [from_dlpack(to_dlpack(first))]
        elif len(kept) == 1:
            address = (first if how == "tensor" else first.untyped_storage()).data_ptr()
            held[:] = [through_pointer(address, first)]
        held[0].add_(1)

    agree(card, x, Skips(visit=lambda kept: held.clear()), each=each)


def test_tensor_that_an_extension_holds_stays_where_it_is(card):
    """An extension may take its argument's pointer, and then call operators."""
    x = random_input(card)
    addresses = []

    def each(kept):
        if len(kept) == 1:
            addresses[:] = [to_dlpack(kept[0]), address_of(kept[0].untyped_storage())]
        assert address_of(kept[0].untyped_storage()) == addresses[1]

    agree(card, x, Skips(visit=lambda kept: addresses.clear()), each=each)


def test_custom_operator_gets_it_in_vram_and_may_write_to_it(card):
    x = random_input(card)
    places = []
    with torch.library._scoped_library("aimdo_spill_test", "DEF") as library:
        library.define("bump(Tensor x) -> ()")
        bump = lambda x: (places.append(in_ram(card, x)), x.add_(1), None)[2]  # noqa: E731
        library.impl("bump", bump, "CompositeExplicitAutograd")
        agree(card, x, Skips(visit=lambda kept: list(map(torch.ops.aimdo_spill_test.bump, kept))))
    assert not any(places)


def test_other_thread_reads_and_writes_while_it_moves(card):
    x = random_input(card)
    shared, counts, stop = [], [], threading.Event()

    def work():
        while not stop.is_set():
            for index, (tensor, count) in enumerate(list(shared)):
                tensor.add_(1)
                count[0] += 1
                if index % 4 == 0 and float(tensor.amin()) != count[0]:
                    counts.append("stale")

    model = Skips()
    on_small_card(card, model, lambda model: model(x), 14)
    thread, interval = threading.Thread(target=work), sys.getswitchinterval()
    thread.start()
    try:
        sys.setswitchinterval(1e-4)
        model(x, each=lambda kept: shared.append((torch.zeros_like(x), [0])))
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert counts == []
    assert sum(in_ram(card, tensor) for tensor, _ in shared) >= 4
    assert all(bool((tensor == count[0]).all()) for tensor, count in shared)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_tensors_are_whole_after_a_failure_and_return_when_there_is_room(card, error):
    x = random_input(card)

    def run(model):
        def fail(kept):
            found.extend(kept)
            raise error

        found, model.visit = [], fail
        with pytest.raises(error):
            model(x)
        return found

    model = Skips()
    expected = on_small_card(card, model, run, 14)
    kept = run(model)
    assert aimdo.stats().spilled_bytes >= 4 * x.nbytes
    assert "Tensors in RAM" in str(aimdo.stats(model))
    assert all(map(torch.equal, kept, expected))
    card.give_back()
    torch.ones(1)
    assert not any(in_ram(card, each) for each in kept)
    assert (aimdo.stats().spilled_bytes, interception.is_on()) == (0, False)
    assert all(map(torch.equal, kept, expected))


def test_torch_behaves_as_usual_while_it_is_watched(card):
    x = random_input(card)

    class Plain(torch.Tensor):
        pass

    class Logging(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            results.append(str(operator))
            return operator(*args, **kwargs or {})

    def visit(kept):
        small = kept[0][:4, :4]
        made = (Plain(), Plain(2, 2), Plain([1]), Plain(small.cpu()), small.as_subclass(Plain) + 1)
        results.extend(type(each) for each in (*made, nn.Parameter(small)))
        results.append(torch.vmap(torch.func.grad(torch.prod))(small).tolist())
        with Logging():
            small.unsqueeze(0) @ small.expand(3, 4, 4)
        with torch.autocast(card.device.type, torch.bfloat16):
            results.append((kept[0] @ kept[1][:WIDTH]).sum().item())
        results.append(torch.linalg.svdvals(small).tolist())
        results.append(kept[0].type_as(x) is kept[0] and kept[1].to(x) is kept[1])
        results.append(ctypes.c_int(len(kept[2].to_sparse_csr().crow_indices())).value)

    results = []
    agree(card, x, Skips(visit=visit))
    third = len(results) // 3
    assert results[:third] == results[third : 2 * third] == results[2 * third :]


@pytest.mark.gpu
def test_triton_kernel_reads_and_writes_it(card):
    x = random_input(card)
    from support.triton_layer import negate

    def visit(kept):
        for each in kept:
            negate[(each.numel() // 1024,)](each, 1024)

    agree(card, x, Skips(visit=visit))


@pytest.mark.gpu
def test_tensor_that_a_graph_reads_stays_where_it_is(card):
    x = random_input(card)

    def run(model):
        model.state, graph = x.clone(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            model.state.add_(1)
        model(x, each=lambda kept: graph.replay())
        return model.state.cpu()

    model = Skips()
    expected = on_small_card(card, model, run, 16)
    assert torch.equal(run(model), expected)
    assert aimdo.stats().verdict == "spill"


@pytest.mark.gpu
def test_another_stream_reads_and_writes_it(card):
    x = random_input(card)
    side = torch.cuda.Stream()

    def each(kept):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(10_000_000)
            kept[len(kept) // 3].add_(1) if len(kept) > 2 else None

    model = Skips(visit=lambda kept: torch.cuda.current_stream().wait_stream(side))
    agree(card, x, model, each=each)
