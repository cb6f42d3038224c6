"""`.cpu()` of a model that runs from its file. The result is the plain model on the CPU."""

import copy
import io
import itertools
import os
import sys
import warnings
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import aimdo
from aimdo_core.device.device import Device
from aimdo_core.sources.extent import Extent
from support.files import gives_notice, in_shell, without_notice
from support.interrupts import interrupt_at, torchs_modes
from support.models import save, stack, streaming

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Windows refuses the writer")


class Scaled(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = 2 * layer(x)
        return x


def build(kind):
    model = kind(*stack(6))
    model[1].weight = model[0].weight
    model[2].register_buffer("table", torch.ones(256, 256))
    return model


@pytest.fixture
def short_of_ram(tmp_path, monkeypatch):
    """Only then does a file that gives no notice keep its weights."""
    if not gives_notice(tmp_path):
        monkeypatch.setattr(Device, "system_has_ram_for", lambda _, size: size < 8 << 20)


class Pair:
    def __init__(self, card, folder, kind=Scaled, *, notice=True):
        aimdo.configure(vram_limit="4MiB")
        self.plain, self.x, empty = build(kind), torch.randn(2, 512), build(kind).to("meta")
        self.path = save(self.plain.state_dict(), folder / "weights")
        empty[1].weight = empty[0].weight
        with nullcontext() if notice else without_notice(self.path):
            self.model = aimdo.offload(empty, checkpoint=self.path)
        for _ in range(3):
            self.model(self.x.to(card.device))


@pytest.fixture
def pair(card, tmp_path, short_of_ram, request):
    pair = Pair(card, tmp_path, getattr(request, "param", Scaled))
    yield pair
    vars(pair).clear()


def in_file(model):
    tensors = (*model.parameters(), *model.buffers())
    weights = {each._weight for each in tensors if hasattr(each, "_weight")}
    return sum(isinstance(each.source, Extent) for each in weights)


MOVES = [
    pytest.param(lambda model: model.cpu(), id="cpu"),
    pytest.param(lambda model: nn.Sequential(model).cpu(), id="from around it"),
    pytest.param(lambda model: model.to("cpu"), id="to", marks=pytest.mark.gpu),
    pytest.param(lambda m: nn.Sequential(m).to("cpu"), id="to, around it", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize("move", MOVES)
@torch.no_grad()
def test_untouched_weights_stay_in_their_file_there_and_back(card, pair, move):
    model, plain, x = pair.model, pair.plain, pair.x.to(card.device)
    parameters = list(map(id, model.parameters()))
    for each in (plain, model):
        each[5].weight.mul_(2)
    move(model)
    assert (aimdo.stats().weight_bytes, aimdo.stats().vram_bytes) == (0, 0)
    assert all(each.is_cpu for each in (*model.parameters(), *model.buffers()))
    torch.save(model.state_dict(), file := io.BytesIO())
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), plain.state_dict())
    assert in_file(model) == 5
    with streaming(aimdo.offload(model)):
        for _ in range(2):
            assert torch.equal(model(x), plain.to(card.device)(x))
    assert in_file(model) == 5
    assert list(map(id, model.parameters())) == parameters


def trained(model, x):
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3)
    model(x).sum().backward()
    optimiser.step()
    return model(x)


def reloaded(module, save=torch.jit.save, load=torch.jit.load):
    save(module, file := io.BytesIO())
    return load(io.BytesIO(file.getvalue()))


def edited(model, x):
    model.state_dict()["0.weight"].mul_(2)
    model[3].weight.detach().numpy()[0] = 1
    return model(x)


def shared(model, x):
    assert all(each.is_shared() for each in model.share_memory().parameters())
    return model(x)


def compiled(model, x):
    torch.compiler.reset()
    model = torch.compile(model, backend="aot_eager", fullgraph=True)
    return model(x) + model(x)


USES = {
    "call": lambda model, x: model(x),
    "a part": lambda model, x: model[2:](x),
    "train": trained,
    "edit": edited,
    "share": shared,
    "cast": lambda model, x: model.double()(x.double()),
    "copy": lambda model, x: copy.deepcopy(model)(x),
    "pickle": lambda m, x: reloaded(m, torch.save, lambda f: torch.load(f, weights_only=False))(x),
    "trace": lambda model, x: reloaded(torch.jit.trace(model, x))(x),
    "script": lambda model, x: reloaded(torch.jit.script(model))(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module()(x),
    "compile": compiled,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "use",
    [pytest.param(k, marks=[pytest.mark.slow] * (k in ("export", "compile"))) for k in USES],
)
def test_it_does_what_the_plain_model_does(pair, use):
    assert torch.equal(USES[use](pair.model.cpu(), pair.x), USES[use](pair.plain, pair.x))


@pytest.mark.slow
@pytest.mark.parametrize("pair", [nn.Sequential], indirect=True)
def test_torchs_own_container_is_compiled_as_the_plain_one(pair):
    assert torch.equal(compiled(pair.model.cpu(), pair.x), compiled(pair.plain, pair.x))


@pytest.mark.parametrize("end", [aimdo.restore, lambda model: model(torch.ones(512))])
def test_restore_or_a_call_makes_it_ordinary_for_good(card, pair, end):
    model = pair.model.cpu()
    end(model)
    assert {type(each) for each in model.parameters()} == {nn.Parameter}
    assert type(model[2].table) is torch.Tensor
    assert model[0].weight is model[1].weight
    for part, plain in zip(model.modules(), pair.plain.modules(), strict=True):
        assert (type(vars(part)), vars(part).keys()) == (dict, vars(plain).keys())


def test_it_moves_to_the_device_as_a_plain_model(card, pair):
    x = pair.x.to(card.device)
    assert torch.equal(pair.model.cpu().to(card.device)(x), pair.plain.to(card.device)(x))


@pytest.mark.parametrize("is_read", [False, True])
@torch.no_grad()
def test_state_dict_from_before_a_move_is_not_the_models(pair, is_read):
    model, expected, held = pair.model, pair.plain[3].weight, []
    for move in (lambda model: model.cpu(), aimdo.offload):
        held.append(model.state_dict()["3.weight"])
        if is_read:
            held[-1].sum()
        move(model)
    model[3].weight.zero_()
    assert all(torch.equal(each.cpu(), expected) for each in held)


@pytest.mark.slow
@torch.no_grad()
def test_ctrl_c_in_a_move_a_save_or_the_first_call_loses_no_weight(card, tmp_path, short_of_ram):
    plain, x, modes = stack(2), torch.randn(2, 512), torchs_modes()
    path = save(plain.state_dict(), tmp_path / "weights")
    for count in itertools.count(step=7):
        model = aimdo.offload(stack(2).to("meta"), checkpoint=path)
        try:
            with interrupt_at(count):
                torch.save(model.cpu().state_dict(), io.BytesIO())
                model(x)
            break
        except KeyboardInterrupt:
            assert torchs_modes() == modes
            assert torch.equal(aimdo.restore(model)(x), plain(x)), count
    assert count > 100


@on_linux
def test_its_file_may_be_overwritten(pair, tmp_path):
    if not gives_notice(tmp_path):
        pytest.skip("this file system grants no leases")
    model = pair.model.cpu()
    in_shell(': > "$0"', pair.path)
    assert torch.equal(model(pair.x), pair.plain(pair.x))


@on_linux
@pytest.mark.parametrize("has_room", [True, False])
def test_file_without_notice_is_left_if_ram_has_room(card, tmp_path, monkeypatch, caplog, has_room):
    pair = Pair(card, tmp_path, notice=False)
    monkeypatch.setattr(Device, "system_has_ram_for", lambda *_: has_room)
    assert in_file(pair.model.cpu()) == (0 if has_room else 6)
    assert caplog.text.count("gives no notice") == has_room
    in_shell(': > "$0"', pair.path)
    with nullcontext() if has_room else pytest.raises(aimdo.CheckpointError, match="shrunk"):
        assert torch.equal(pair.model(pair.x), pair.plain(pair.x))


@on_linux
@torch.no_grad()
def test_forked_child_may_run_it(pair):
    model, threads = pair.model.cpu(), torch.get_num_threads()
    try:
        torch.set_num_threads(1)  # a child lacks the others
        expected = pair.plain(pair.x)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            child = os.fork()
        if not child:
            try:
                os._exit(not torch.equal(model(pair.x), expected))
            finally:
                os._exit(2)
    finally:
        torch.set_num_threads(threads)
    assert os.waitpid(child, 0)[1] == 0
