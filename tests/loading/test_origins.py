"""`aimdo.load`, with loaders that do what no library here does."""

import mmap
import sys
import threading

import pytest
import torch
from torch import nn

import aimdo
from aimdo_core.loading import pending
from support.models import MIB, calls_in, stack, streaming


@pytest.fixture
def paths(card, tmp_path, monkeypatch):
    monkeypatch.setattr(pending, "BYTES_PER_SCAN", 1)
    aimdo.configure(vram_limit="4MiB")
    for name in "ab":
        torch.save([torch.randn(256, 512) / 16 for _ in range(8)], tmp_path / name)
    return tmp_path / "a", tmp_path / "b"


def loader(make, afterwards=lambda layer, made: None):
    """Each layer's weight is made from a tensor in each of two files."""

    def load(*paths):
        model, kept = nn.Sequential(), []
        for a, b in zip(*(torch.load(path, weights_only=True) for path in paths), strict=True):
            layer = nn.Linear(512, 512, bias=False, device="meta")
            layer.weight = nn.Parameter(made := make(a, b).view(512, 512))
            kept.append(made if afterwards.__name__ == "through_an_alias" else None)
            model.append(layer)
        with torch.no_grad():
            for layer, made in zip(model, kept, strict=True):
                afterwards(layer, made)
        return model

    return load


@torch.no_grad()
def share_in_files(card, load, paths):
    plain, model = load(*paths).to(card.device), aimdo.load(load, *paths)
    x = torch.randn(2, 512, device=card.device)
    with streaming(model):
        for _ in range(3):
            assert torch.equal(model(x), plain(x))
    assert torch.equal(model[1].weight[250:260].cpu(), plain[1].weight[250:260].cpu())
    return sum(not layer.weight._weight.is_in_ram for layer in model) / len(model)


KEPT = {
    "cat": lambda a, b: torch.cat([a, b]),
    "keywords": lambda a, b: torch.concatenate(tensors=(b, a), axis=0),
    "swapped halves": lambda a, b: torch.cat([a[128:], b, a[:128]]).clone(),
    "stack of stacks": lambda a, b: torch.cat([torch.stack(t.chunk(4)) for t in (a, b)], dim=-2),
    "part of a stack": lambda a, b: torch.stack([a, b, a.clone()])[1:],
    "casts joined": lambda a, b: torch.cat([a.half(), b.to(dtype=torch.half)]).float(),
    "parts of casts": lambda a, b: torch.stack([*b.half().chunk(2), *a.half().chunk(2)]).type_as(a),
    "cast of a join": lambda a, b: torch.cat([a, b]).to("cpu", torch.bfloat16).clone().float(),
    "cast that was read": lambda a, b: (t := torch.cat([a, b]).half().float(), t.sum())[0],
}
COMPUTED = {
    "columns": lambda a, b: torch.cat([a, b], dim=1),
    "transposed": lambda a, b: torch.cat([a, b]).T.contiguous(),
    "promoted": lambda a, b: torch.cat([a, b.half()]),
    "unlike casts": lambda a, b: torch.cat([a.half().float(), b.bfloat16().float()]),
    "cast of a change": lambda a, b: torch.cat([a.mul_(2).half(), b.half()]).float(),
    "changed cast": lambda a, b: torch.cat([a.half(), b.half()]).neg_().float(),
    "cast to integers": lambda a, b: torch.cat([a, b]).to(torch.int8).float(),
    "source changed": lambda a, b: torch.cat([a.mul_(2), b]),
    "copy changed": lambda a, b: torch.cat([a.clone().neg_(), b]),
    "one value changed": lambda a, b: (t := torch.cat([a, b]), t.data[-1, -1].add_(1))[0],
}


@pytest.mark.parametrize("name", KEPT)
def test_rearranged_bytes_stay_in_their_files(card, paths, name):
    assert share_in_files(card, loader(KEPT[name]), paths) == 1


@pytest.mark.parametrize("name", COMPUTED)
def test_other_bytes_go_to_ram(card, paths, name, caplog):
    before = paths[0].read_bytes()
    assert share_in_files(card, loader(COMPUTED[name]), paths) == 0
    assert caplog.text.count("8.0 MiB of weights are in RAM") == 1
    assert paths[0].read_bytes() == before


def through_an_alias(layer, made):
    made.mul_(2)


@pytest.mark.parametrize(
    "change",
    [
        through_an_alias,
        lambda layer, _: layer.weight.mul_(2),
        lambda layer, _: layer.weight.data[3].zero_(),
        lambda layer, _: setattr(layer.weight, "data", layer.weight.flip(0)),
        lambda layer, _: (layer.half().weight.add_(1), layer.float()),
    ],
)
def test_weight_that_the_loader_changes_after_placing_it(card, paths, change):
    assert share_in_files(card, loader(KEPT["cat"], change), paths) == 0


@pytest.mark.parametrize(
    "cast",
    [
        lambda layer, _: layer.half().float(),
        lambda layer, _: layer.to(torch.float8_e4m3fn).bfloat16().to("cpu", torch.float32),
    ],
)
def test_weight_that_the_loader_casts_after_placing_it(card, paths, cast):
    assert share_in_files(card, loader(KEPT["cat"], cast), paths) == 1


def test_source_that_changes_after_its_cast_leaves_the_cast_as_it_was(card, paths):
    def make(a, b):
        cast = torch.cat([a.half(), b.half()])
        a.zero_()
        return cast.float()

    assert share_in_files(card, loader(make), paths) == 1


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("mmap", [None, True])
def test_state_dict_of_another_type_stays_in_its_file(card, tmp_path, assign, mmap):
    aimdo.configure(vram_limit="4MiB")
    torch.save(stack(16).half().state_dict(), tmp_path / "model.pt")

    def load(path):
        model, state = stack(16), torch.load(path, mmap=mmap)
        state = {name: each.float() for name, each in state.items()} if assign else state
        model.load_state_dict(state, assign=assign)
        return model

    assert share_in_files(card, load, [tmp_path / "model.pt"]) == 1


class Marked(nn.Parameter):
    pass


@pytest.mark.parametrize(
    "mark",
    [Marked, lambda t: torch.Tensor._make_subclass(Marked, t), lambda t: t.as_subclass(Marked)],
)
def test_cast_can_be_given_a_class_or_be_kept(card, paths, mark):
    def load(path):
        casts = [each.half() for each in torch.load(path)[:2]]
        return stack(2), mark(casts[0]), casts[1]

    for ours, theirs in zip(aimdo.load(load, paths[0])[1:], load(paths[0])[1:], strict=True):
        assert type(ours) is type(theirs)
        assert torch.equal(ours, theirs)


def test_mapped_weight_that_the_loader_changes_leaves_the_others_in_the_file(card, tmp_path):
    def load(path):
        model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8)))
        if not path.exists():
            torch.save(model.state_dict(), path)
        model.load_state_dict(torch.load(path), assign=True)
        model[2].weight.data[100, 100] = 1
        return model

    aimdo.configure(vram_limit="4MiB")
    assert share_in_files(card, load, [tmp_path / "model.pt"]) == 7 / 8


def test_views_that_do_not_begin_where_the_file_does(card, tmp_path):
    """Windows does not tell where they do."""

    def load(path):
        model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8)))
        with path.open("rb") as file:
            for index, layer in enumerate(model):
                view = mmap.mmap(file.fileno(), MIB, access=mmap.ACCESS_COPY, offset=index * MIB)
                layer.weight.data = torch.frombuffer(view, dtype=torch.float32).view(512, 512)
        return model

    aimdo.configure(vram_limit="4MiB")
    (tmp_path / "raw").write_bytes(bytes((torch.randn(2 * MIB) / 16).numpy()))
    share = share_in_files(card, load, [tmp_path / "raw"])
    assert share == (1 / 8 if sys.platform == "win32" else 1)


def test_load_unpickles_no_more_than_the_loader(card, tmp_path):
    torch.save(nn.Linear(2, 2), tmp_path / "model.pt")
    with pytest.raises(Exception, match="Weights only load failed"):
        aimdo.load(torch.load, tmp_path / "model.pt")
    assert isinstance(aimdo.load(torch.load, tmp_path / "model.pt", weights_only=False), nn.Linear)


def test_other_threads_load_as_ever(card, paths):
    def load():
        thread = threading.Thread(target=lambda: theirs.extend(torch.load(paths[0])))
        thread.start()
        thread.join()
        return nn.Linear(512, 512)

    theirs = []
    assert aimdo.stats(aimdo.load(load)).weight_bytes == MIB
    paths[0].write_bytes(b"")  # which a mapping would not survive
    assert theirs[0].isfinite().all()


def test_loader_that_fails_leaves_nothing(card, paths):
    def fail(layer, made):
        raise KeyError("theirs")

    stock = torch.load
    with pytest.raises(KeyError, match="theirs"):
        aimdo.load(loader(KEPT["cat"], fail), *paths)
    assert torch.load is stock


@pytest.mark.parametrize(
    ("bad", "options", "cause"),
    [
        ("org/model", {}, "name or a path.*class before it"),
        (None, {}, "cannot be a NoneType"),
        (nn.ReLU(), {}, "loaded already"),
        (dict, {}, "returned a dict"),
        (pytest.fail, {"compress": "yes"}, "not True, False or None"),
        (pytest.fail, {"device": 99}, "does not exist|no GPU 99"),
    ],
)
def test_bad_arguments_are_named(card, bad, options, cause):
    with pytest.raises(aimdo.UsageError, match=cause):
        aimdo.load(bad, **options)


@pytest.mark.parametrize("mapped", [True, None], ids=["mapped by the loader", "read"])
@pytest.mark.parametrize("way", ["as they are", "cloned", "copied in"])
def test_ten_times_the_shards_take_ten_times_the_work(card, tmp_path, way, mapped):
    def load(count):
        model = nn.Sequential(*(nn.Linear(256, 256, False, "meta") for _ in range(count)))
        for index, layer in enumerate(model.to_empty(device="cpu")):
            state = torch.load(tmp_path / str(index), mmap=mapped)
            state["weight"] = state["weight"].clone() if way == "cloned" else state["weight"]
            layer.load_state_dict(state, assign=way != "copied in")
        return model

    for index in range(200):
        torch.save({"weight": torch.randn(256, 256)}, tmp_path / str(index))
    _, few, many = (calls_in(lambda n=count: aimdo.load(load, n)) for count in (1, 20, 200))
    assert many < 12 * few


@pytest.mark.sim
def test_small_weight_leaves_its_file_aligned_as_it_was(card, tmp_path):
    """A CPU's sums depend on that."""
    (tmp_path / "values").write_bytes(bytes(range(64)) * 300)

    def build():
        values = torch.from_file(str(tmp_path / "values"), size=4097, dtype=torch.float32)
        layer = nn.Linear(32, 128, bias=False)
        layer.weight = nn.Parameter(values[1:].view(128, 32))
        return layer

    plain, layer = build(), aimdo.load(build)
    assert layer.weight.data_ptr() % 64 == plain.weight.data_ptr() % 64 == 4
    assert torch.equal(layer.weight, plain.weight)
