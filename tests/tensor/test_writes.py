"""No write is lost, whoever makes it and whether or not it says so."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import aimdo
from aimdo_core.tensor.traits import traits_of
from support.models import MIB, Runner, plain_and_offloaded, run_python, stack

_library = torch.library.Library("aimdo_writes", "DEF")
_library.define("double(Tensor values) -> ()")
_library.define("triple_(Tensor values) -> Tensor")
_library.define("halve(Tensor values) -> Tensor")
KEPT = []
_library.define("keep(Tensor values) -> int")
_library.impl("keep", lambda values: KEPT.append(values[1:]) or 0, "CompositeExplicitAutograd")
_library.impl("double", lambda values: [values.data.mul_(2), None][1], "CompositeExplicitAutograd")
_library.impl("halve", lambda values: values.data.div_(2).sum(), "CompositeExplicitAutograd")
_library.impl("triple_", lambda values: values.data.mul_(3).sum(), "CompositeExplicitAutograd")


@pytest.mark.parametrize("operator", ["double", "triple_", "halve"])
@torch.no_grad()
def test_extension_that_does_not_declare_its_write(card, operator):
    plain, model = plain_and_offloaded(stack(1), card)
    for each in (plain, model):
        getattr(torch.ops.aimdo_writes, operator)(each[0].weight)
    assert torch.equal(aimdo.restore(model)[0].weight, plain[0].weight.cpu())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_running_statistics_that_are_parameters(card, kind, mode):
    norm = kind(16384, track_running_stats=True)
    for name in ("running_mean", "running_var"):
        setattr(norm, name, nn.Parameter(getattr(norm, name), requires_grad=False))
    plain, model = plain_and_offloaded(norm, card)
    x = torch.randn(2, 16384, 3, device=card.device)
    with mode():
        for training in (True, True, False):
            assert torch.equal(model.train(training)(x), plain.train(training)(x))
        before, version = aimdo.stats(model).uploaded_bytes, plain.running_var._version
        model(x), plain(x)
    # An older torch's instance norm writes them even when it is not training.
    assert (aimdo.stats(model).uploaded_bytes > before) == (plain.running_var._version > version)
    assert torch.equal(aimdo.restore(model).running_var, plain.running_var.cpu())


@pytest.mark.no_fake_driver
def test_every_write_that_torch_knows_of_is_known_here():
    """torch's own analysis has exceptions for the operators whose schemas are silent."""
    silent = 0
    for schema in torch._C._jit_get_all_schemas():
        namespace, name = schema.name.split("::")
        overload = f"{schema.name}.{schema.overload_name}".rstrip(".")
        if namespace != "aten" or not torch._C._dispatch_has_kernel(overload):
            continue
        operator = getattr(getattr(torch.ops.aten, name), schema.overload_name or "default")
        ours = {argument for _, argument in traits_of(operator).written}
        if schema.is_mutable:
            theirs = {each.name for each in schema.arguments if each.is_write}
        else:
            info = torch._C._SchemaInfo(schema)
            theirs = {each.name for each in schema.arguments if info.is_mutable(each.name)}
            silent += bool(theirs)
        assert theirs <= ours, overload
    assert silent >= 3


@pytest.mark.parametrize("part", [lambda w, i: w[i], lambda w, i: w[:, i]], ids=["rows", "columns"])
def test_threads_that_write_to_one_weight_lose_nothing(card, part):
    weight = aimdo.offload(stack(1))[0].weight.data.zero_()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: [part(weight, i).add_(1) for _ in range(25)], range(4)))
    assert [part(weight, i)[9].item() for i in range(4)] == [25] * 4
    assert weight.sum() == 4 * 25 * 512


@torch.no_grad()
def test_writing_a_row_moves_about_a_row(card):
    run = Runner(card, 2, 4 * MIB)
    run.step()
    before = run.stats.uploaded_bytes
    row = run.model[0].weight[700]
    for write in (row.neg_, run.model.state_dict()["0.weight"][700].neg_):
        write()
    row.copy_(row.clone())
    run.step()
    assert run.stats.uploaded_bytes - before < MIB / 4


@pytest.mark.parametrize("rows", [slice(3), slice(200, 203), slice(-3, None)], ids=str)
@torch.no_grad()
def test_part_of_a_page_locked_weight_can_be_written(card, monkeypatch, rows):
    """Only a GPU refuses a copy that runs out of locked pages, so this watches its start."""
    plain, model = plain_and_offloaded(stack(6), card, "2MiB")
    for _ in range(3):
        model(torch.ones(512, device=card.device))
    assert aimdo.stats(model).pinned_host_bytes > 5 * MIB
    home, move, starts = model[3].weight._weight.read().data_ptr(), torch.Tensor.to, []
    with monkeypatch.context() as spy:
        spy.setattr(
            torch.Tensor, "to", lambda t, *a, **k: starts.append(t.data_ptr()) or move(t, *a, **k)
        )
        model[3].weight[rows].mul_(2)
    plain[3].weight[rows].mul_(2)
    assert [home < start < home + MIB for start in starts] == [False]
    assert torch.equal(model[3].weight, plain[3].weight)


@torch.no_grad()
def test_output_that_would_be_resized_is_refused_and_changes_nothing(card):
    plain, model = plain_and_offloaded(stack(1), card)
    with pytest.warns(UserWarning, match="resized"), pytest.raises(aimdo.UsageError, match="shape"):
        torch.neg(torch.ones(3, device=card.device), out=model[0].weight.data)
    assert torch.equal(model[0].weight, plain[0].weight)


RANK = """if True:
    import copy, sys, torch, aimdo
    from torch import distributed as dist
    from support import cards, models

    rank, card = int(sys.argv[1]), cards.open_card()
    dist.init_process_group("gloo", "file://" + sys.argv[2], rank=rank, world_size=2)
    torch.manual_seed(rank)
    pair = models.plain_and_offloaded(models.stack(6), card, "3MiB")
    x = models.input_for(pair[0], card)
    for model in pair:
        model(x)
        weights = [layer.weight.data for layer in model]
        dist.broadcast(weights[0], src=0)
        dist.broadcast(model.state_dict()["1.weight"], src=1)
        pending = [dist.all_reduce(weights[2], async_op=True)]
        pending += [dist.all_gather([weights[3], weights[4]], weights[5], async_op=True)]
        if not x.is_cuda:  # gloo sends only from the CPU. Neither of these may wait for the other.
            pending += [dist.irecv(weights[1][:9], 1 - rank), dist.isend(weights[5][:9], 1 - rank)]
        while pending:
            pending.pop().wait()
    assert torch.equal(pair[0](x), pair[1](x))
    for got, expected in zip(aimdo.restore(pair[1]).parameters(), pair[0].parameters()):
        assert torch.equal(got, expected.cpu())
    dist.destroy_process_group()
"""


@pytest.mark.no_fake_driver
def test_collectives_write_to_weights(tmp_path):
    def run(rank, store):
        return run_python("-c", RANK, rank, store, GLOO_SOCKET_IFNAME="lo")

    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(run, "01", itertools.repeat(tmp_path / "store")):
            assert result.returncode == 0, result.stderr


@pytest.mark.no_fake_driver
@torch.no_grad()
def test_extension_may_keep_its_argument(card):
    plain, model = plain_and_offloaded(stack(8), card, "3MiB")
    for layer in model:
        torch.ops.aimdo_writes.keep(layer.weight)
    aimdo.restore(model)
    for layer in plain:
        assert torch.equal(KEPT.pop(0), layer.weight[1:])
