"""Weights that are buffers, and buffers that are not weights."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import aimdo
from support.models import MIB, MODES, calls_in, plain_and_offloaded, save, streaming


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randn(512, 512) / 16)

    def forward(self, x):
        halves = self.weight.chunk(2)
        return torch.cat([x @ half.T for half in halves], dim=1).tanh()


class Block(Frozen):
    """With layers inside its call."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(512, 512)

    def forward(self, x):
        return self.inner(super().forward(x))


class Reader(nn.Module):
    """It never calls the layer whose buffer it reads."""

    def __init__(self):
        super().__init__()
        self.store = Frozen()

    def forward(self, x):
        return (x @ self.store.weight).tanh()


class Hoard(nn.Module):
    def __init__(self):
        super().__init__()
        for index in range(16):
            self.register_buffer(f"w{index}", torch.randn(512, 512) / 16)

    def forward(self, x):
        for index in range(16):
            x = (x @ getattr(self, f"w{index}")).tanh()
        return x


def layers(kind=Frozen):
    return kind() if kind is Hoard else nn.Sequential(*(kind() for _ in range(16)))


@pytest.fixture
def x(card):
    return torch.randn(2, 512, device=card.device)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", [Frozen, Block, Reader, Hoard])
def test_buffers_stream_and_then_fit(card, x, kind, mode):
    plain, model = plain_and_offloaded(layers(kind), card)
    size = aimdo.stats(model).weight_bytes
    for limit, most in (("8MiB", size), (None, 0)):
        aimdo.configure(vram_limit=limit)
        for _ in range(5):
            before = aimdo.stats(model).uploaded_bytes
            with mode():
                assert torch.equal(model(x), plain(x))
        assert most // 2 <= aimdo.stats(model).uploaded_bytes - before <= most
    assert (size >= 16 * MIB, aimdo.stats(model).kept_names) == (True, ())


def test_gradients_pass_through_them(card, x):
    plain, model = plain_and_offloaded(layers(), card)
    for _ in range(3):
        ours, theirs = (torch.autograd.grad(m(x.requires_grad_()).sum(), x) for m in (model, plain))
        assert torch.equal(*ours, *theirs)


class Remembering(Frozen):
    def __init__(self, write):
        super().__init__()
        self.register_buffer("cache", torch.randn(128, 512))
        self.write, self.steps = write, 0

    def forward(self, x):
        self.steps += 1
        if self.steps > 2:  # once it has passed for a weight
            self.write(self, x)
        return super().forward(x) + self.cache.mean(0)


WRITES = {
    "rows": lambda self, x: self.cache[self.steps : self.steps + 2].copy_(x),
    "whole": lambda self, x: self.cache.mul_(0.5),
    "data": lambda self, x: setattr(self.cache, "data", self.cache + x[0]),
    "replaced": lambda self, x: setattr(self, "cache", torch.cat([self.cache, x])),
}


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("write", WRITES)
def test_buffer_that_passes_write_to_stays_on_the_device(card, x, write, mode):
    plain, model = plain_and_offloaded(layers(lambda: Remembering(WRITES[write])), card)
    for _ in range(6):
        with mode():
            assert torch.equal(model(x), plain(x))
    figures = aimdo.stats(model)
    assert set(figures.kept_names) == {f"{index}.cache" for index in range(16)}
    assert figures.weight_bytes == 16 * MIB
    assert type(model[0].cache) is torch.Tensor
    assert torch.equal(aimdo.restore(model)[3].cache, plain[3].cache.cpu())


def test_blank_and_outsize_buffers_stay_from_the_start(card):
    model = Frozen()
    model.register_buffer("cache", torch.zeros(MIB))
    model.register_buffer("outsize", torch.ones(3 * MIB))
    aimdo.configure(vram_limit="8MiB")
    assert aimdo.stats(aimdo.offload(model)).kept_names == ("outsize", "cache")


EDITS = {
    "in place": lambda model: model[2].weight.mul_(0.5),
    "state dict": lambda model: model.state_dict()["2.weight"].mul_(0.5),
    "load": lambda model: model.load_state_dict(layers().state_dict()),
    "casts": lambda model: model.half().float(),
    "assign": lambda model: model.load_state_dict(
        layers().to(model[0].weight.device).state_dict(), assign=True
    ),
}


@pytest.mark.parametrize("edit", EDITS)
@torch.no_grad()
def test_edited_buffers_go_on_streaming(card, x, edit):
    plain, model = plain_and_offloaded(layers(), card)
    for each in (plain, model):
        each(x)
        assert each[2].weight is each[2].weight
        torch.manual_seed(1)
        EDITS[edit](each)
    assert torch.equal(model[2].weight, plain[2].weight)
    with streaming(model):
        for _ in range(3):
            assert torch.equal(model(x), plain(x))
    assert aimdo.stats(model).kept_names == ()


@torch.no_grad()
def test_copies_and_checkpoints(card, x, tmp_path):
    source = layers()
    path, buffer = save(source.state_dict(), tmp_path / "m.safetensors"), source[0].weight
    plain, model = plain_and_offloaded(source, card)
    assert type(buffer) is torch.Tensor  # as `.to()` leaves it
    assert b"aimdo" not in pickle.dumps(model)
    with torch.device("meta"):
        empty = layers()
    for each in (copy.deepcopy(model), aimdo.offload(empty, checkpoint=path)):
        assert aimdo.stats(each).weight_bytes == 16 * MIB
        assert torch.equal(each(x), plain(x))
    assert torch.equal(pickle.loads(pickle.dumps(model)).to(card.device)(x), plain(x))


def test_threads_share_them(card, x):
    plain, model = plain_and_offloaded(layers(), card)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(each, plain(x)) for each in pool.map(model, [x] * 24))


def test_layer_that_fails_holds_nothing(card, x):
    plain, model = plain_and_offloaded(layers(), card)
    for _ in range(3):
        with pytest.raises(RuntimeError, match="shapes"):
            model(x[:, :5])
        assert card.context.transfers().lease_count == 0
        assert torch.equal(model(x), plain(x))


@torch.no_grad()
def test_compiled_whole(card, x):
    plain, model = plain_and_offloaded(layers(), card)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with streaming(model):
        for _ in range(3):
            assert torch.equal(compiled(x), plain(x))
    torch.compiler.reset()


RESHAPINGS = {
    "t_": lambda buffer: buffer.t_(),
    "unsqueeze_": lambda buffer: buffer.unsqueeze_(0).transpose_(0, 1).squeeze_(),
    "as_strided_": lambda buffer: buffer.as_strided_((8, 512), (1024, 1), 512),
    "smaller": lambda buffer: buffer.resize_(64, 512),
    "larger": lambda buffer: buffer.resize_(len(buffer) + 8, 512)[-8:].fill_(2),
    "resize_as_": lambda buffer: buffer.resize_as_(buffer[:9].clone()),
    "set_": lambda buffer: buffer.set_(buffer[:64] * 2),
    "out": lambda buffer: torch.cat([buffer.clone()] * 2, out=buffer.resize_(0)),
}


@pytest.mark.parametrize("in_calls", [False, True])
@pytest.mark.parametrize("name", RESHAPINGS)
@torch.no_grad()
def test_buffer_may_change_its_shape_in_place(card, x, name, in_calls):
    class Reshaping(Frozen):
        def forward(self, reshape):
            if reshape:
                RESHAPINGS[name](self.weight)
            return self.weight * 2

    plain, model = plain_and_offloaded(Reshaping(), card)
    for reshape in (False, True, False, name != "as_strided_", False):
        for each in (plain, model) if reshape and not in_calls else ():
            RESHAPINGS[name](each.weight)
        assert torch.equal(model(reshape and in_calls), plain(reshape and in_calls))
        assert model.weight.stride() == plain.weight.stride()
    assert torch.equal(aimdo.restore(model).weight, plain.weight.cpu())


def test_offloading_ten_times_as_many_takes_ten_times_the_work(card):
    def calls_for(count):
        model = nn.Sequential(*(nn.Module() for _ in range(count)))
        for part in model:
            part.register_buffer("table", torch.ones(128, 128))
        return calls_in(lambda: aimdo.restore(aimdo.offload(model)))

    calls_for(1)
    assert calls_for(300) < 12 * calls_for(30)
