"""What a loader reads or copies is its own, as it is without aimdo."""

import gc
import os
import sys
import zipfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import aimdo
from aimdo_core.loading import pending
from support.files import in_shell, without_notice
from support.models import MIB, input_for, stack

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Windows keeps writers out")


@pytest.fixture
def state(card):
    aimdo.configure(vram_limit="3MiB")
    return stack(4).state_dict()


@pytest.fixture
def path(state, tmp_path):
    torch.save(state, tmp_path / "model.pt")
    return tmp_path / "model.pt"


def made_of(state):
    model = stack(4).to("meta")
    model.load_state_dict(state, assign=True)
    return model


@torch.no_grad()
def agree(model, plain, card):
    x, plain = input_for(plain, card), plain.to(card.device)
    return all(torch.equal(model(x), plain(x)) for _ in range(3))


def is_mapped(tensor, path):
    for line in Path("/proc/self/maps").read_text().splitlines():
        begin, end = (int(each, 16) for each in line.split()[0].split("-"))
        if begin <= tensor.data_ptr() < end:
            return str(path) in line
    return False


def from_numpy(path):
    start = path.read_bytes().index(torch.load(path)["1.weight"].numpy().tobytes()[:256])
    return torch.from_numpy(np.memmap(path, np.float32, "r", start, (512, 512)).copy())


WAYS = {
    "read": lambda path: torch.load(path)["1.weight"],
    "view": lambda path: torch.load(path)["1.weight"].view(-1).view(512, 512),
    "array": lambda path: torch.from_numpy(torch.load(path)["1.weight"].numpy()),
    "clone": lambda path: torch.load(path, mmap=True)["1.weight"].clone(),
    "copy of a mapped array": from_numpy,
}


@on_linux
@pytest.mark.parametrize("ending", ["returns", "fails"])
@pytest.mark.parametrize("way", WAYS)
def test_tensor_that_is_no_weight_leaves_its_file(card, state, path, way, ending):
    kept = []

    def load():
        kept.append(WAYS[way](path))
        assert ending == "returns"
        return made_of(torch.load(path))

    with pytest.raises(AssertionError) if ending == "fails" else nullcontext():
        aimdo.load(load)
    assert not is_mapped(kept[0], path)
    gc.collect()
    in_shell(': > "$0"', path)
    assert torch.equal(kept[0], state["1.weight"])


@on_linux
def test_resumed_run_saves_over_its_checkpoint(card, state, path):
    torch.save({"model": state, "average": (average := stack(4).state_dict())}, path)
    model, saved = aimdo.load(lambda: (made_of((saved := torch.load(path))["model"]), saved))
    assert not model[0].weight._weight.is_in_ram
    saved["model"]["0.weight"].zero_()
    torch.save({"model": model.state_dict(), "average": saved["average"]}, path)
    torch.testing.assert_close(
        torch.load(path, "cpu"), {"model": state, "average": average}, rtol=0, atol=0
    )


def test_model_that_the_loader_does_not_return_is_ordinary(card, state, path, monkeypatch):
    monkeypatch.setattr(pending, "BYTES_PER_SCAN", 1)
    others = []

    def load():
        others.append(stack(4))
        others[0].load_state_dict(torch.load(path))
        return made_of(torch.load(path))

    aimdo.load(load)
    assert {type(each) for each in others[0].parameters()} == {nn.Parameter}
    assert agree(others[0].to(card.device), made_of(state), card)


@on_linux
@pytest.mark.parametrize("notice", [True, False])
@pytest.mark.parametrize("writer", ["torch", "another program"])
def test_each_part_may_come_through_the_same_file(card, state, tmp_path, writer, notice):
    def load():
        parts = {}
        for name, tensor in state.items():
            torch.save({name: tensor}, path if writer == "torch" else tmp_path / "remote")
            if writer != "torch":
                in_shell('cp "$0" "$1"', tmp_path / "remote", path)
            parts |= torch.load(path)
        return made_of(parts)

    (path := tmp_path / "download").touch()
    with nullcontext() if notice else without_notice(path):
        assert agree(aimdo.load(load), made_of(state), card)


@on_linux
@pytest.mark.parametrize("moment", ["in the loader", "afterwards"])
@pytest.mark.parametrize("way", WAYS)
def test_edit_survives_a_writer(card, state, path, way, moment):
    def load(writes=False):
        model = made_of(torch.load(path) | {"1.weight": WAYS[way](path).add_(0.5)})
        if writes:
            in_shell(': > "$0"', path)
        return model

    plain, model = load(), aimdo.load(load, moment == "in the loader")
    in_shell(': > "$0"', path)
    assert agree(model, plain, card)


@on_linux
def test_mapped_array_whose_name_has_gone_to_another_file(card, tmp_path):
    def load():
        array = np.memmap(tmp_path / "a", np.float32, "r", shape=(512, 512))
        (tmp_path / "b").replace(tmp_path / "a")
        (layer := nn.Linear(512, 512)).weight.data = torch.from_numpy(array.copy())
        return layer

    for name, value in (("a", 1), ("b", 2)):
        np.full(MIB // 4, value, np.float32).tofile(tmp_path / name)
    assert aimdo.load(load).weight.eq(1).all()


def test_checkpoint_that_was_zipped_again_with_compression(card, state, path, tmp_path):
    again = tmp_path / "again.pt"
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(again, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert agree(aimdo.load(lambda: made_of(torch.load(again))), made_of(state), card)


@pytest.mark.parametrize("name", ["LOADERS_SETTING", "HF_DEACTIVATE_ASYNC_LOAD"])
def test_what_a_loader_sets_stays_set(card, state, path, monkeypatch, name):
    monkeypatch.setenv(name, "before")
    monkeypatch.setenv("LOADERS_OTHER", "before")
    monkeypatch.setattr(torch, "load", torch.load)

    def load():
        os.environ[name] = "1"
        del os.environ["LOADERS_OTHER"]
        inner = torch.load
        torch.load = lambda file: (inner(file), "theirs")
        return stack(1)

    aimdo.load(load)
    assert (os.environ[name], os.getenv("LOADERS_OTHER")) == ("1", None)
    loaded, mark = torch.load(path)
    assert (mark, torch.equal(loaded["0.weight"], state["0.weight"])) == ("theirs", True)


def test_default_device_that_a_loader_sets_stays_set(card):
    def load():
        model = stack(1)
        torch.set_default_device("meta")
        return model

    try:
        aimdo.load(load)
        assert torch.ones(1).is_meta
    finally:
        torch.set_default_device(None)
    assert not torch.overrides._get_current_function_mode_stack()
