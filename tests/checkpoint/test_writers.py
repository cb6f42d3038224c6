"""Someone writes to the file that a model runs from. Windows does not let them."""

import ctypes
import gc
import json
import os
import signal
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch

import aimdo
from support.models import MIB, input_for, save, stack

if sys.platform == "linux":
    import fcntl
    import resource
else:
    __test__ = False


@pytest.fixture
def folder(tmp_path):
    """One whose files give notice."""
    (tmp_path / "probe").touch()
    with (tmp_path / "probe").open("rb") as file:
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError:
            pytest.skip("this file system grants no leases")
    return tmp_path


class Run:
    def __init__(self, card, folder, kind, *, notice=True):
        aimdo.configure(vram_limit="4MiB")
        self.plain, self.path = stack(6), folder / "weights"
        self.state = {name: tensor.clone() for name, tensor in self.plain.state_dict().items()}
        self.model, self.x = stack(6).to("meta"), input_for(self.plain, card)
        self.plain.to(card.device)
        if kind == "mapped":
            torch.save(self.state, self.path)
            self.model.load_state_dict(torch.load(self.path, mmap=True), assign=True)
            self.address = self.model[0].weight.data_ptr()
        else:
            save(self.state, self.path)
        with nullcontext() if notice else self.path.open("r+b"):
            aimdo.offload(self.model, checkpoint=None if kind == "mapped" else self.path)

    @torch.no_grad()
    def check(self, passes=1):
        for _ in range(passes):
            assert torch.equal(self.model(self.x), self.plain(self.x))

    def is_whole(self, state):
        return all(torch.equal(state[name].cpu(), value) for name, value in self.state.items())


@contextmanager
def limited(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def truncate_holding_the_gil(path):
    assert ctypes.PyDLL(None).truncate(bytes(path), ctypes.c_long(0)) == 0


def overwrite_in_place(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


def rename_and_empty_from_another_process(path):
    subprocess.run(["sh", "-c", ': > "$0"', path.rename(path.with_name("renamed"))], check=True)


both_kinds = pytest.mark.parametrize("kind", ["checkpoint", "mapped"])


@both_kinds
@pytest.mark.parametrize(
    "write", [truncate_holding_the_gil, overwrite_in_place, rename_and_empty_from_another_process]
)
def test_model_keeps_its_values(card, folder, kind, write):
    run = Run(card, folder, kind)
    run.check(3)  # by when what streams is page-locked
    storage, heard = run.model[5].weight.untyped_storage(), []
    before = signal.signal(signal.SIGIO, lambda *arguments: heard.append(arguments))
    try:
        with torch.no_grad():
            queued = run.model(run.x)
        write(run.path)
        run.check(3)
    finally:
        signal.signal(signal.SIGIO, before)
    assert not heard
    assert torch.equal(queued, run.plain(run.x))
    assert storage[9001] == run.state["5.weight"].untyped_storage()[9001]
    assert run.is_whole(aimdo.restore(run.model).state_dict())


@pytest.mark.sim
def test_writer_waits_for_uploads_that_are_queued(card, folder):
    run = Run(card, folder, "checkpoint")
    run.check(3)
    card.delay_uploads(0.1)
    run.check()  # which leaves the next pass's first uploads queued
    overwrite_in_place(run.path)
    card.delay_uploads(0)
    run.check(2)


@both_kinds
def test_model_can_be_saved_over_its_file(card, folder, kind):
    run = Run(card, folder, kind)
    run.check()
    torch.save(run.model.state_dict(), run.path)
    assert run.is_whole(torch.load(run.path))
    run.check()


def test_mapped_weights_are_not_copied_and_stay_guarded_after_a_restore(card, folder):
    run = Run(card, folder, "mapped")
    state = aimdo.restore(run.model).state_dict()
    assert state["0.weight"].data_ptr() == run.address
    state["0.weight"][0] = run.state["0.weight"][0] = 7
    del run.model
    gc.collect()
    os.truncate(run.path, 0)
    assert run.is_whole(state)


def test_mapped_weights_are_copied_if_there_is_no_notice(card, tmp_path, caplog):
    run = Run(card, tmp_path, "mapped", notice=False)
    os.truncate(run.path, 0)
    run.check(2)
    assert caplog.text.count("gives no notice") == 1


def test_storage_outlives_its_file_even_with_no_notice(card, tmp_path):
    run = Run(card, tmp_path, "checkpoint", notice=False)
    run.check(3)
    storage = run.model[5].weight.untyped_storage()
    overwrite_in_place(run.path)
    os.truncate(run.path, 0)
    assert storage[9001] == run.state["5.weight"].untyped_storage()[9001]
    run.check(3)


@both_kinds
def test_no_room_for_the_copy_is_an_error(card, folder, kind):
    run = Run(card, folder, kind)
    with limited(resource.RLIMIT_FSIZE, MIB):
        os.truncate(run.path, 0)
    with pytest.raises(aimdo.CheckpointError, match="no room or no time"):
        run.check()


@both_kinds
def test_forked_child_neither_delays_a_writer_nor_loses_its_views(card, folder, kind):
    run = Run(card, folder, kind)
    storage = run.model[5].weight.untyped_storage()
    expected = ctypes.string_at(storage.data_ptr(), MIB)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        began, child = time.monotonic(), os.fork()
    if not child:
        try:
            os.truncate(run.path, 0)
            os._exit(ctypes.string_at(storage.data_ptr(), MIB) != expected)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert time.monotonic() - began < 30
    run.check()


@pytest.mark.parametrize("fate", ["deleted", "replaced", "emptied", "emptied unannounced"])
def test_shards_take_no_descriptor_each(card, folder, fate):
    plain = stack(48, MIB // 4)
    shards = {name: f"{name.partition('.')[0]}.safetensors" for name in plain.state_dict()}
    for name, layer in plain.named_children():
        save(layer.state_dict(prefix=f"{name}."), folder / f"{name}.safetensors")
    (folder / "index.json").write_text(json.dumps({"weight_map": shards}))
    aimdo.configure(vram_limit="6MiB")
    model, x = stack(48, MIB // 4).to("meta"), input_for(plain, card)
    before, last = len(list(Path("/proc/self/fd").iterdir())), folder / "47.safetensors"
    with last.open("r+b") if fate == "emptied unannounced" else nullcontext():
        aimdo.offload(model, checkpoint=folder / "index.json")
    assert len(list(Path("/proc/self/fd").iterdir())) < before + 24
    for path in list(folder.glob("*.safetensors")):
        if fate.startswith("emptied"):
            path.rename(path.with_suffix(".moved")).write_bytes(b"")
        else:
            path.unlink()
        if fate == "replaced":
            path.write_bytes(bytes(MIB // 2))
    refused = pytest.raises(aimdo.CheckpointError, match=r"47\.safetensors.*shrunk")
    with torch.no_grad(), refused if fate == "emptied unannounced" else nullcontext():
        for _ in range(3):
            assert torch.equal(model(x), plain.to(card.device)(x))
