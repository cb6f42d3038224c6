"""`load` where a library reads safetensors without mapping them, as transformers does on Windows.

This also runs under Wine, so it may import only what ci/requirements-windows.txt has.
"""

import gc
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM, modeling_utils

import aimdo
from aimdo_core.loading import pending
from aimdo_core.memory.file import files_at
from aimdo_core.modules.inventory import weights_of
from aimdo_core.modules.targets import modules_of
from aimdo_core.tensor.host_view import HostView
from support import wait_until, windows_branch
from support.interrupts import interrupt_at
from support.models import MIB, run_python, streaming
from support.private_memory import growth_during
from support.windows_branch import logits_of, moved

LAYERS = 6


@pytest.fixture(autouse=True)
def as_on_windows(card, monkeypatch):
    monkeypatch.setattr(modeling_utils, "sys", windows_branch.WindowsSys())
    monkeypatch.setattr(pending, "BYTES_PER_SCAN", 1)
    aimdo.configure(vram_limit="4MiB")


def share_in_ram(target):
    weights = weights_of(modules_of(target).values())
    return sum(each.size * each.is_in_ram for each in weights) / sum(each.size for each in weights)


# ---- The libraries' own loaders ----


@pytest.mark.slow
def test_models_take_little_private_memory_at_any_time(card, tmp_path):
    windows_branch.write(tmp_path, card.device)
    variables = {"HF_DEACTIVATE_ASYNC_LOAD": "0", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    result = run_python("-m", "support.windows_branch", tmp_path, **variables)
    shutil.rmtree(tmp_path)
    print(result.stdout)
    assert result.returncode == 0, result.stderr[-3000:]


def published(kind, folder, card, **options):
    """Returns what checks a model against the plain one."""
    windows_branch.build(kind, 1).save_pretrained(folder, max_shard_size="5MB")
    plain = moved(AutoModelForCausalLM.from_pretrained(folder, **options), card.device)
    expected = logits_of(plain, card.device)
    aimdo.configure(vram_limit="20MiB")
    return lambda model: torch.equal(logits_of(model, card.device), expected)


def with_worker_threads(folder):
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "0"
    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("kind", windows_branch.KINDS)
@pytest.mark.parametrize("loader", [AutoModelForCausalLM, with_worker_threads])
def test_weights_stay_in_their_files(card, tmp_path, monkeypatch, caplog, kind, loader):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "0")
    is_right = published(kind, tmp_path / "modèle 模型", card)
    model = aimdo.load(loader, tmp_path / "modèle 模型")
    assert (is_right(model), share_in_ram(model)) == (True, 0)
    assert "in RAM" not in caplog.text


def test_cast_stays_in_the_file(card, tmp_path, caplog):
    is_right = published("qwen3_moe", tmp_path, card, dtype=torch.float16)
    model = aimdo.load(AutoModelForCausalLM, tmp_path, dtype=torch.float16)
    assert (is_right(model), share_in_ram(model)) == (True, 0)
    assert "cast them" not in caplog.text


def test_cast_that_the_device_cannot_make_is_named(card, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("aimdo_core.sources.casts._is_the_same_on", lambda *arguments: False)
    is_right = published("qwen3_moe", tmp_path, card, dtype=torch.float16)
    model = aimdo.load(AutoModelForCausalLM, tmp_path, dtype=torch.float16)
    assert (is_right(model), share_in_ram(model)) == (True, 1)
    assert "cast them from torch.bfloat16 to torch.float16" in caplog.text
    assert "ask for the dtype that those have" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="Windows keeps writers out, and Wine links")
def test_linked_snapshot_may_be_overwritten(card, tmp_path):
    is_right = published("qwen3_moe", tmp_path / "snapshot", card)
    blobs = {path: tmp_path / str(index) for index, path in enumerate(tmp_path.glob("*/*"))}
    for path, blob in blobs.items():
        path.rename(blob)
        path.symlink_to(Path("..", blob.name))
    model = aimdo.load(AutoModelForCausalLM, tmp_path / "snapshot")
    for blob in blobs.values():
        blob.write_bytes(b"")
    assert (is_right(model), share_in_ram(model)) == (True, 0)


@torch.no_grad()
def test_pipeline(card, tmp_path, caplog):
    # The other tests serve where there is no diffusers.
    from zoo import diffusers, draw, flux_pipeline

    (plain := flux_pipeline()).save_pretrained(tmp_path)
    expected = draw(plain.to(card.device))
    aimdo.configure(vram_limit="8MiB")
    for disable_mmap in (False, True):
        pipeline = aimdo.load(diffusers.DiffusionPipeline, tmp_path, disable_mmap=disable_mmap)
        assert (draw(pipeline) == expected, share_in_ram(pipeline)) == (True, 0)
    del pipeline  # an import that fails within diffusers keeps this frame alive
    assert "in RAM" not in caplog.text


PROGRAM = """
import sys, aimdo, torch
from support.windows_branch import AutoModelForCausalLM, WindowsSys, logits_of, modeling_utils
from aimdo_core.loading import pending
from aimdo_core.modules.inventory import weights_of

modeling_utils.sys, pending.BYTES_PER_SCAN, results = WindowsSys(), 1, []
for place in (lambda model: model.to("cuda"), aimdo.offload):
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
    assert model.model.embed_tokens.weight._weight.is_pending
    if place is not aimdo.offload:
        assert logits_of(model, "cpu").is_cpu
    place(model)
    results.append(logits_of(model, model.device))
    in_ram = [each.name for each in weights_of([model]) if each.is_in_ram]
    assert len(in_ram) <= (place is aimdo.offload), in_ram  # which knows nothing of the last read
    assert aimdo.stats(model).weight_bytes > 20 << 20
assert torch.equal(*results)
"""


@pytest.mark.slow
@pytest.mark.no_fake_driver
def test_aimdo_run(tmp_path):
    windows_branch.build("llama", 1).save_pretrained(tmp_path)
    (tmp_path / "card.py").write_text(PROGRAM)
    result = run_python("-m", "aimdo", "run", tmp_path / "card.py", tmp_path)
    assert result.returncode == 0, result.stderr[-3000:]


# ---- Loaders that do what no library here does ----


@pytest.fixture
def path(tmp_path):
    tensors = {str(index): torch.randn(512, 512) / 16 for index in range(LAYERS)}
    save_file(tensors | {"stack": torch.randn(LAYERS, 512, 512) / 16}, tmp_path / "file")
    return tmp_path / "file"


def opened(read):
    def each(path):
        with safe_open(filename=path, framework="pt", backend="pread") as file:
            yield from (read(file, index) for index in range(LAYERS))

    return each


def by_name(read):
    return lambda path: map(read(path).pop, map(str, range(LAYERS)))


def read_bytes(path):
    with open(path.as_posix(), "rb") as file:  # noqa: PTH123
        return load(file.read())


def on_a_worker(file, index):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(file.get_tensor, str(index)).result()


def halves(path):
    with safe_open(path, "pt", backend="pread") as file:
        for first in range(0, LAYERS, 2):
            yield from file.get_slice("stack")[first : first + 2].unbind()


READS = {
    "get_tensor": opened(lambda file, index: file.get_tensor(str(index))),
    "whole slice": opened(lambda file, index: file.get_slice(str(index))[:]),
    "part of a slice": opened(lambda file, index: file.get_slice("stack")[index]),
    "clone": opened(lambda file, index: file.get_tensor(str(index)).clone()),
    "worker": opened(on_a_worker),
    "halves of one storage": halves,
    "load_file": by_name(lambda path: load_file(path, backend="pread")),
    "open": by_name(read_bytes),
    "read_bytes": by_name(lambda path: load(path.read_bytes())),
}


def with_gaps(file, index):
    return file.get_slice("stack")[index // 2 * 2 : index // 2 * 2 + 2, :256].view(512, 512)


CHANGED = {
    "edited": opened(lambda file, index: file.get_tensor(str(index)).mul_(2)),
    "with gaps": opened(with_gaps),
    "other bytes": by_name(lambda path: load(path.read_bytes()[: -LAYERS * MIB * 2] + NOISE)),
}
NOISE = (torch.arange(LAYERS * MIB // 2).sin() / 16).numpy().tobytes()


def loader(read=READS["get_tensor"], afterwards=lambda model: None, kind=nn.Parameter):
    def load_model(path):
        model = nn.Sequential(*(nn.Linear(512, 512, False, "meta") for _ in range(LAYERS)))
        for layer, tensor in zip(model, read(path), strict=True):
            del layer.weight
            layer.weight = kind(tensor.detach())
        del tensor
        with torch.no_grad():
            afterwards(model)
        return model

    return load_model


@torch.no_grad()
def checked(card, load_model, path):
    plain, model = moved(load_model(path), card.device), aimdo.load(load_model, path)
    x = torch.randn(2, 512, device=card.device)
    with streaming(model):
        assert all(torch.equal(model(x), plain(x)) for _ in range(3))
    return model


@pytest.mark.parametrize("kind", [nn.Parameter, nn.Buffer])
@pytest.mark.parametrize("name", READS)
def test_each_read_is_freed_while_the_loader_runs(card, path, name, kind):
    def look(model):
        load_file(path, backend="pread")  # as for the next shard
        freed[:] = [type(layer.weight) is HostView for layer in model]

    freed = []
    assert share_in_ram(checked(card, loader(READS[name], look, kind), path)) == 0
    assert freed == [True] * LAYERS


def test_what_the_loader_freed_last_goes_back_to_the_system(card, path):
    def with_scratch(path):
        model = loader()(path)
        # Two, since the first to be freed may set off a purge that was due.
        [torch.ones(64 * MIB, dtype=torch.uint8) for _ in range(2)].clear()
        return model

    aimdo.load(loader(), path)  # for what it imports
    _, _, after = growth_during(lambda: aimdo.load(with_scratch, path))
    assert max(after) < 16 * MIB


@pytest.mark.parametrize("name", CHANGED)
def test_other_bytes_go_to_ram(card, path, name, caplog):
    assert share_in_ram(checked(card, loader(CHANGED[name]), path)) == 1
    assert "computed or changed them" in caplog.text


def join(model):
    model[0].weight = nn.Parameter(torch.cat([model[1].weight[256:], model[2].weight[:256]]))


AFTER_PLACING = {
    "reads": (lambda model: [each.sum() for each in model.parameters()], 0),
    "moves to the CPU": (lambda model: model.to("cpu"), 0),
    "copies": (lambda model: model._apply(torch.clone), 0),
    "joins": (join, 0),
    "copies in": (lambda model: model[0].weight.copy_(model[1].weight), 0),
    "edits": (lambda model: model[0].weight.data.cpu()[3].zero_(), 1),
    "edits an array": (lambda model: model[0].weight.detach().numpy().fill(1 / 512), 1),
    "casts": (lambda model: model.half().float(), 0),
}


@pytest.mark.parametrize("name", AFTER_PLACING)
def test_loader_may_use_a_weight_that_was_freed(card, path, name):
    action, in_ram = AFTER_PLACING[name]
    assert share_in_ram(checked(card, loader(afterwards=action), path)) == in_ram / LAYERS


@pytest.mark.gpu
def test_loader_may_move_freed_weights_to_the_gpu(card, path):
    """As `transformers.pipeline` does."""
    assert share_in_ram(checked(card, loader(afterwards=lambda model: model.cuda()), path)) == 0


def test_loader_that_fails_does_not_read_its_model_into_ram(card, path):
    def fail(model):
        kept.append(model[0].weight)
        raise KeyError

    kept = []
    with pytest.raises(KeyError):
        aimdo.load(loader(afterwards=fail), path)
    assert not kept[0]._weight.is_in_ram
    assert torch.equal(kept[0], load_file(path)["0"])


def test_what_the_loader_keeps_is_ordinary_and_holds_no_file(card, path):
    def keep(model):
        kept["read"] = load_file(path, backend="pread")["0"]
        kept["alias"], kept["removed"] = model[0].weight.data, model.pop(1).weight

    kept, state = {}, load_file(path, backend="pread")
    model = aimdo.load(loader(afterwards=keep), path)
    assert [type(each) for each in kept.values()] == [torch.Tensor, torch.Tensor, nn.Parameter]
    assert all(map(torch.equal, kept.values(), map(state.get, "001")))
    kept["alias"].zero_()
    assert torch.equal(model[0].weight.cpu(), state["0"])
    del model
    wait_until(lambda: (gc.collect(), aimdo.stats(), not files_at(path))[-1])


def test_freed_weight_that_is_larger_than_the_limit_is_read(card, path):
    def load_model():
        layer = nn.Module()
        layer.weight = nn.Parameter(load_file(path, backend="pread")["stack"])
        load_file(path, backend="pread")
        return layer

    layer, expected = aimdo.load(load_model), load_file(path, backend="pread")["stack"]
    assert expected.nbytes > card.context.limits.vram_limit
    assert torch.equal(layer.weight, expected.to(card.device))


def test_adapter_that_was_freed_keeps_its_values(card, path):
    def adapt(model):
        with safe_open(path, "pt", backend="pread") as file:
            model.requires_grad_(False).adapter = nn.Parameter(file.get_slice("0")[:32])
            file.get_tensor("0")

    model = aimdo.load(loader(afterwards=adapt), path)
    assert torch.equal(model.adapter.cpu(), model[0].weight[:32].cpu())
    assert model.adapter.requires_grad
    assert model.adapter.any()


def test_other_threads_read_as_ever(card, path):
    def elsewhere():
        with safe_open(path, "pt", backend="pread") as file:
            theirs.extend([type(file.get_slice("0")), file.get_tensor("0"), files_at(path)])

    def load_model():
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()
        return nn.Linear(512, 512)

    theirs = []
    aimdo.load(load_model)
    elsewhere()
    assert (theirs[0], torch.equal(theirs[1], theirs[4]), theirs[2]) == (theirs[3], True, [])


def all_that_is_patched():
    owners = (safe_open, safetensors.torch, modeling_utils, modeling_utils.PreTrainedModel)
    return [dict(vars(owner)) for owner in owners]


@pytest.mark.parametrize("name", ["get_tensor", "load_file", "open"])
def test_damaged_file_gives_the_librarys_error_and_nothing_stays_patched(card, path, name):
    path.write_bytes(path.read_bytes()[:-1])
    before = all_that_is_patched()
    with pytest.raises(SafetensorError):
        aimdo.load(loader(READS[name]), path)
    assert all_that_is_patched() == before


@pytest.mark.no_fake_driver
def test_ctrl_c_leaves_nothing_patched(card, path):
    before, count = all_that_is_patched(), 0
    while True:
        try:
            with interrupt_at(count := count + 151):
                aimdo.load(loader(), path)
            break
        except KeyboardInterrupt:
            assert all_that_is_patched() == before, count
    assert count > 1000
    assert share_in_ram(checked(card, loader(), path)) == 0
