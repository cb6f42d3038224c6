"""Someone writes to the file that a model runs from. Windows does not let them."""

import ctypes
import gc
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import aimdo
from aimdo_core.memory.file import File
from support.files import gives_notice, in_shell, limited, without_notice
from support.graphs import Reader
from support.models import MIB, input_for, run_python, save, stack

__test__ = sys.platform == "linux"


@pytest.fixture
def folder(tmp_path):
    if not gives_notice(tmp_path):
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
        else:
            save(self.state, self.path)
        with nullcontext() if notice else without_notice(self.path):
            aimdo.offload(self.model, checkpoint=None if kind == "mapped" else self.path)

    @torch.no_grad()
    def check(self, passes=1):
        for _ in range(passes):
            assert torch.equal(self.model(self.x), self.plain(self.x))

    def is_whole(self, state):
        return all(torch.equal(state[name].cpu(), value) for name, value in self.state.items())


def truncate_holding_the_gil(path):
    assert ctypes.PyDLL(None).truncate(bytes(path), ctypes.c_long(0)) == 0


def overwrite_in_place(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


def rename_and_empty_from_another_process(path):
    in_shell(': > "$0"', path.rename(path.with_name("renamed")))


def touch(path):
    in_shell('touch "$0"', path)


def set_the_date(path):
    os.utime(path, (1, 1))


BLANK = 'dd if=/dev/zero of="$0" bs=1M count=5 conv=notrunc status=none'
both_kinds = pytest.mark.parametrize("kind", ["checkpoint", "mapped"])


@both_kinds
@pytest.mark.parametrize(
    "write",
    [
        truncate_holding_the_gil,
        overwrite_in_place,
        rename_and_empty_from_another_process,
        touch,
        set_the_date,
    ],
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
    in_shell(BLANK, run.path)
    card.delay_uploads(0)
    run.check(2)


@pytest.mark.sim
@torch.no_grad()
def test_unannounced_writer_cannot_reach_uploads_that_were_vouched_for(card, tmp_path):
    saved = Reader(card)
    path = save(saved.state_dict(), tmp_path / "weights")
    aimdo.configure(vram_limit=6 * card.unit)
    with without_notice(path):
        model = aimdo.offload(Reader(card).to("meta"), checkpoint=path)
    for _ in range(3):
        model()
    weights = [tensor._weight for tensor in model.parameters()]
    card.delay_uploads(0.05)
    for weight, expected in zip(weights, saved.parameters(), strict=True):
        lease = weight.try_lease()
        arrived = ctypes.string_at(lease.address, 64) == ctypes.string_at(expected.data_ptr(), 64)
        lease.release()
        assert arrived
    card.delay_uploads(0)


def through_python(value, path):
    with path.open("wb") as file:
        torch.save(value, file)


@both_kinds
@pytest.mark.parametrize("notice", [True, False])
@pytest.mark.parametrize("write", [torch.save, through_python])
def test_model_can_be_saved_over_its_file(card, folder, kind, notice, write):
    run = Run(card, folder, kind, notice=notice)
    run.check()
    for _ in range(2):
        write(run.model.state_dict(), run.path)
        assert run.is_whole(torch.load(run.path))
        run.check()


@pytest.mark.parametrize("write", [torch.save, through_python])
def test_save_is_refused_before_it_destroys_what_cannot_be_copied(card, folder, write, monkeypatch):
    run = Run(card, folder, "checkpoint")
    before = run.path.read_bytes()
    monkeypatch.setattr(File, "copy_aside", lambda file: False)
    with pytest.raises(aimdo.CheckpointError, match="save under another name"):
        write(run.model.state_dict(), run.path)
    assert run.path.read_bytes() == before
    run.check()


@pytest.mark.timeout(300, method="thread")  # the usual way needs this signal
def test_handled_signals_do_not_fail_a_save(card, folder):
    run = Run(card, folder, "checkpoint")
    before = signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
    try:
        torch.save(run.model.state_dict(), run.path)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert run.is_whole(torch.load(run.path))


@pytest.mark.no_fake_driver
def test_copy_leaves_the_writer_the_room_on_its_disk(folder):
    """16 MiB give way to 36, on a disk of 40."""
    script = """if True:
        import sys, torch, aimdo
        from support.models import MIB, save, stack
        state, path = stack().state_dict(), __import__("pathlib").Path(sys.argv[1], "model")
        models = [aimdo.offload(stack().to("meta"), checkpoint=save(state, path))]
        torch.save([models[0].state_dict(), torch.ones(5 * MIB)], path)
        assert torch.equal(torch.load(path)[0]["9.weight"], state["9.weight"])
    """
    mount = 'mount -t tmpfs -o size=40m tmpfs "$0" && exec "$@"'
    on_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, folder]
    if not shutil.which("unshare") or subprocess.run([*on_small_disk, "true"]).returncode:
        pytest.skip("a small disk cannot be mounted here")
    result = run_python("-c", script, folder, under=on_small_disk)
    assert result.returncode == 0, result.stderr


def copies_in_use():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if re.search(r"/(#\d+|memfd:aimdo) .deleted", line)}


def test_models_from_one_file_share_one_copy(card, folder):
    run, before = Run(card, folder, "checkpoint"), copies_in_use()
    second = aimdo.offload(stack(6).to("meta"), checkpoint=run.path)
    assert len({each.untyped_storage().data_ptr() for each in second.parameters()}) == 12
    in_shell(BLANK, run.path)
    assert len(copies_in_use() - before) == 1
    assert run.is_whole(second.state_dict())


@pytest.mark.slow
@pytest.mark.no_fake_driver
def test_writer_that_outwaits_a_stopped_process_gives_an_error(folder):
    """It takes as long as Linux holds a writer back, usually 45 seconds."""
    script = f"""if True:
        import pathlib, sys, pytest, aimdo
        from checkpoint.test_writers import Run, in_shell
        from support.cards import open_card
        run = Run(open_card(), pathlib.Path(sys.argv[1]), "mapped")
        run.check(3)
        in_shell('kill -STOP $PPID; sleep 1; {BLANK}; kill -CONT $PPID', run.path)
        with pytest.raises(aimdo.CheckpointError, match="written to"):
            run.check()
    """
    result = run_python("-c", script, folder)
    assert result.returncode == 0, result.stderr


def test_mapped_weights_stay_in_their_file_until_a_restore(card, folder):
    run = Run(card, folder, "mapped")
    assert not any(layer.weight._weight.is_in_ram for layer in run.model)
    state = aimdo.restore(run.model).state_dict()
    state["0.weight"][0] = run.state["0.weight"][0] = 7
    del run.model
    gc.collect()
    in_shell(': > "$0"', run.path)
    assert run.is_whole(state)


@pytest.mark.sim
def test_mapped_weights_are_page_locked_even_if_their_file_cannot_be(card, folder, caplog):
    card.context.library.aimdo_device_take_notices(card.context.handle)  # an earlier test's
    run = Run(card, folder, "mapped")
    card.fail("lock_host", times=int(os.environ["AIMDO_BACKEND"] != "rocm"))  # which locks no file
    run.check(4)
    figures = aimdo.stats(run.model)
    assert figures.pinned_host_bytes >= figures.weight_bytes - figures.resident_bytes
    assert "page-lock" not in caplog.text
    in_shell(BLANK, run.path)
    run.check(2)


@pytest.mark.parametrize(
    "script",
    [BLANK, f'touch -r "$0" "$0.date"; {BLANK}; touch -r "$0.date" "$0"', f'{BLANK}; rm "$0"'],
    ids=["in place", "with its date put back", "and then deleted"],
)
def test_unannounced_write_is_an_error(card, tmp_path, script):
    run = Run(card, tmp_path, "checkpoint", notice=False)
    run.check(3)
    in_shell(script, run.path)
    for _ in range(2):
        with pytest.raises(aimdo.CheckpointError, match="written to"):
            run.check()


@pytest.mark.parametrize(
    "script", ['chmod 400 "$0"', 'ln "$0" "$0.2"', 'mv "$0" "$0.2"', 'rm "$0"']
)
def test_file_without_notice_may_get_another_mode_or_name(card, tmp_path, script):
    run = Run(card, tmp_path, "checkpoint", notice=False)
    in_shell(script, run.path)
    run.check(3)


def test_mapped_weights_are_copied_if_there_is_no_notice(card, tmp_path, caplog):
    run = Run(card, tmp_path, "mapped", notice=False)
    in_shell(': > "$0"', run.path)
    run.check(2)
    assert caplog.text.count("gives no notice") == 1


def test_storage_outlives_its_file_even_with_no_notice(card, tmp_path):
    run = Run(card, tmp_path, "checkpoint", notice=False)
    run.check(3)
    storage = run.model[5].weight.untyped_storage()
    in_shell(f'{BLANK}; : > "$0"', run.path)
    assert storage[9001] == run.state["5.weight"].untyped_storage()[9001]
    run.check(3)


@both_kinds
def test_copy_goes_to_ram_if_no_disk_has_room(card, folder, kind):
    run = Run(card, folder, kind)
    with limited("RLIMIT_FSIZE", MIB):
        in_shell(': > "$0"', run.path)
    run.check(3)


def test_forked_workers_make_no_copies(card, folder):
    run, (reader, writer) = Run(card, folder, "checkpoint"), os.pipe()
    before = copies_in_use()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if not child:
        os.read(reader, 1)
        os._exit(len(copies_in_use() - before))
    in_shell(BLANK, run.path)
    os.write(writer, b"!")
    assert os.waitpid(child, 0)[1] == 0
    os.close(reader), os.close(writer)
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
    with without_notice(last) if fate == "emptied unannounced" else nullcontext():
        aimdo.offload(model, checkpoint=folder / "index.json")
    assert len(list(Path("/proc/self/fd").iterdir())) < before + 24
    for path in list(folder.glob("*.safetensors")):
        if fate.startswith("emptied"):
            in_shell(': > "$0"', path.rename(path.with_suffix(".moved")))
        else:
            path.unlink()
        if fate == "replaced":
            path.write_bytes(bytes(MIB // 2))
    refused = pytest.raises(aimdo.CheckpointError, match=r"47\.safetensors.*shrunk")
    with torch.no_grad(), refused if fate == "emptied unannounced" else nullcontext():
        for _ in range(3):
            assert torch.equal(model(x), plain.to(card.device)(x))
