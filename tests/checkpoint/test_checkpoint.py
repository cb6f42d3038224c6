"""`offload(model, checkpoint=...)`: weights that stay in their file."""

import copy
import io
import json
import os
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import aimdo
from support.models import MIB, input_for, save, stack, streaming, write_safetensors


class Loaded:
    """A plain stack, its checkpoint, and an empty stack."""

    def __init__(self, card, folder):
        aimdo.configure(vram_limit="6MiB")
        self.plain = stack(12)
        self.state = {name: tensor.clone() for name, tensor in self.plain.state_dict().items()}
        self.path = save(self.state, folder / "model.safetensors")
        self.model = copy.deepcopy(self.plain).to("meta")
        self.plain.to(card.device)
        self.x = input_for(self.plain, card)

    def offload(self, checkpoint=None):
        assert aimdo.offload(self.model, checkpoint=checkpoint or self.path) is self.model
        return self

    @torch.no_grad()
    def check(self, passes=1):
        for _ in range(passes):
            assert torch.equal(self.model(self.x), self.plain(self.x))

    def check_refused(self, message, checkpoint=None):
        before = [(type(p), p.device, id(p)) for p in self.model.parameters()]
        attributes = set(vars(self.model))
        with pytest.raises(aimdo.AimdoError, match=message):
            self.offload(checkpoint)
        assert [(type(p), p.device, id(p)) for p in self.model.parameters()] == before
        assert set(vars(self.model)) == attributes

    def shard(self, folder, names=("a.safetensors", "b.safetensors")):
        shards = {key: names[index % 2] for index, key in enumerate(self.state)}
        for name in names:
            tensors = {key: self.state[key] for key in shards if shards[key] == name}
            save(tensors, folder / name.replace("\\", "/"))
        return {"metadata": {}, "weight_map": shards}


@pytest.fixture
def build(card, tmp_path):
    """A function, so that nothing but the test holds the model."""
    return lambda: Loaded(card, tmp_path)


@pytest.mark.parametrize("pinned_limit", [None, "1MiB", 0])
def test_weights_stream_from_the_file(build, pinned_limit, caplog):
    aimdo.configure(pinned_limit=pinned_limit)
    run = build().offload()
    with streaming(run.model):
        run.check(4)
    figures = aimdo.stats(run.model)
    locked = figures.pinned_host_bytes >= figures.weight_bytes - figures.resident_bytes
    assert locked == (pinned_limit is None)
    assert "page-lock" not in caplog.text
    assert all(isinstance(p, nn.Parameter) and p.requires_grad for p in run.model.parameters())


@pytest.mark.sim
@pytest.mark.parametrize("call", ["lock_read_only", "lock_host"])
def test_file_that_cannot_be_locked_streams_from_locked_copies(build, card, caplog, call):
    run = build().offload()
    card.fail(call, times=1000)
    with streaming(run.model):
        run.check(4)
    figures = aimdo.stats(run.model)
    assert figures.pinned_host_bytes >= figures.weight_bytes - figures.resident_bytes > 0
    assert "page-lock" not in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_index_as_editors_save_it_in_a_folder_with_any_name(build, tmp_path, encoding):
    run, folder = build(), tmp_path / "模型 é 'x'"
    (folder / "sub").mkdir(parents=True)
    index = run.shard(folder, ("modèle-1.safetensors", "sub\\2.safetensors"))
    text = json.dumps(index, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (folder / "model.safetensors.index.json").write_bytes(text.encode(encoding))
    run.offload(str(folder)).check()


def test_folder_with_variants_gives_the_usual_one_or_asks(build, tmp_path):
    run = build()
    for name in ("model.fp16.safetensors", "other.safetensors"):
        save({"x": torch.zeros(1)}, tmp_path / name)
    moved = run.path.rename(tmp_path / "third.safetensors")
    run.check_refused("several checkpoints.*other", tmp_path)
    moved.rename(run.path)
    run.offload(tmp_path).check()


@pytest.mark.parametrize("prefix", ["model.diffusion_model.", ""])
def test_names_may_differ_by_a_prefix(build, tmp_path, prefix):
    run = build()
    path = save({prefix + key: value for key, value in run.state.items()}, tmp_path / "p")
    aimdo.offload(run.model if prefix else nn.ModuleDict({"body": run.model}), checkpoint=path)
    run.check()


def test_pipeline_takes_each_empty_component_from_its_subfolder(build, tmp_path):
    run = build()
    (tmp_path / "unet").mkdir()
    run.path.rename(tmp_path / "unet/diffusion_pytorch_model.safetensors")
    pipeline = SimpleNamespace(components={"unet": run.model, "vae": stack(1)})
    aimdo.offload(pipeline, checkpoint=tmp_path)
    run.check()
    assert aimdo.stats(pipeline).weight_bytes == 13 * MIB


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(512, 512), nn.Linear(512, 512)
        self.second.weight = self.first.weight
        self.convolution = nn.Conv2d(64, 64, 3).to(memory_format=torch.channels_last)
        flat = torch.randn(3, 256, 512)
        self.upper, self.lower = nn.Parameter(flat[:2]), nn.Parameter(flat[1:])
        self.nothing, self.scalar = nn.Parameter(torch.empty(0, 3)), nn.Parameter(torch.tensor(2.0))
        self.norm, self.rnn = nn.BatchNorm1d(512), nn.GRU(128, 128)
        self.register_buffer("unsaved", torch.arange(4.0), persistent=False)


def test_ties_strides_overlaps_and_buffers_survive(card, tmp_path, caplog):
    plain = Awkward()
    state = plain.state_dict()
    del state["first.weight"]
    path = save(state | {"extra": torch.ones(3)}, tmp_path / "awkward.safetensors")
    with torch.device("meta"):
        model = Awkward()
    with pytest.raises(aimdo.AimdoError, match=r"'unsaved'.*init_empty_weights"):
        aimdo.offload(model, checkpoint=path)
    model.unsaved = plain.unsaved
    aimdo.offload(model, checkpoint=path)
    assert model.first.weight is model.second.weight
    for name, expected in (*plain.named_parameters(), *plain.named_buffers()):
        got = dict((*model.named_parameters(), *model.named_buffers()))[name]
        assert (got.device, got.stride()) == (card.device, expected.stride())
        assert torch.equal(got.cpu(), expected)
    x = torch.randn(3, 128, device=card.device)
    assert torch.equal(model.rnn(x)[0], plain.to(card.device).rnn(x)[0])
    with torch.no_grad():
        model.upper.zero_()
    assert not model.lower[0].any()
    assert "are copied into RAM: the model lays them out otherwise" in caplog.text


def test_tie_survives_the_saving_of_a_state_dict_that_is_in_its_file(card, tmp_path):
    model = stack(2)
    path = save(model.state_dict(), tmp_path / "model.safetensors")
    aimdo.offload(model, checkpoint=path)
    model[1].weight = model[0].weight
    torch.save(model.state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()))
    assert saved["0.weight"].data_ptr() == saved["1.weight"].data_ptr()


def in_bfloat16(run):
    run.x = run.x.bfloat16()
    for each in (run.plain, run.model):
        each.bfloat16()
    return run


def test_model_keeps_its_dtype_and_its_weights_stay_in_the_file(build, caplog):
    run = in_bfloat16(build())
    run.offload().check()
    assert not any(layer.weight._weight.is_in_ram for layer in run.model)
    assert not caplog.text


def test_cast_that_the_device_makes_otherwise_is_kept_in_ram_and_says_so(
    build, caplog, monkeypatch
):
    monkeypatch.setattr("aimdo_core.sources.casts._is_the_same_on", lambda *arguments: False)
    in_bfloat16(build()).offload().check()
    assert "6.0 MiB of weights, such as '0.weight', are copied" in caplog.text
    assert "Build it as torch.float32" in caplog.text


@torch.no_grad()
def test_edits_copies_and_restore_leave_the_file_alone(build, card):
    run = build().offload()
    contents = run.path.read_bytes()
    run.check(3)
    duplicate = copy.deepcopy(run.model)
    assert torch.equal(duplicate(run.x), run.plain(run.x))
    for each in (run.model, run.plain):
        each[0].weight.mul_(2)
        each[1].state_dict()["weight"][3].zero_()
        each[2].load_state_dict(each[3].state_dict())
    run.model[4].weight.untyped_storage()[0] = run.model[4].weight.untyped_storage()[0]
    run.check(2)
    file = io.BytesIO()
    torch.save(run.model.state_dict(), file)
    file.seek(0)
    for state in (torch.load(file), aimdo.restore(run.model).state_dict()):
        assert all(torch.equal(state[k].cpu(), v.cpu()) for k, v in run.plain.state_dict().items())
    assert run.path.read_bytes() == contents


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


HEADERS = {
    "not valid JSON": b"{",
    "not valid JSON.*(recursion|Stack overflow)": b"[" * 100_000,
    "not valid JSON.*utf-8": b'{"\xff": 1}',
    "'a' comes twice": b'{"a": 1, "a": 2}',
    "not a JSON object": [],
    "'a' lacks": {"a": None},
    "'b' lacks": {"b": entry(shape=[-2, -1])},
    "'c' lacks": {"c": entry(shape=[2.0])},
    "'d' lacks": {"d": entry(offsets=[0])},
    "'e' lacks": {"e": entry(shape=[1 << 62] * 100_000)},
    "'a' has 8 bytes, but": {"a": entry(shape=[1 << 62, 4])},
    "'a' has -8 bytes": {"a": entry(offsets=[8, 0])},
    "dtype 'F7'": {"a": entry("F7")},
    "'b' does not begin where 'a' ends": {"a": entry(), "b": entry("U8", [4], [4, 8])},
    "'a' does not begin where": {"a": entry("U8", [4], [4, 8])},
    "4 bytes too many after 'a'": {"a": entry("U8", [4], [0, 4])},
}


def test_inconsistent_header_is_refused_by_file_and_tensor(build, tmp_path):
    run = build()
    for index, (message, header) in enumerate(HEADERS.items()):
        path = write_safetensors(tmp_path / f"bad{index}", header, bytes(8))
        run.check_refused(f"(?=.*bad{index}).*{message}", path)
    run.offload().check()


def test_truncated_or_foreign_file_is_refused(build, tmp_path):
    run = build()
    whole = run.path.read_bytes()
    contents = {
        "only 0 bytes": b"",
        "truncated inside its header": whole[:100],
        "truncated at byte .* inside '11.weight'": whole[:-4096],
        "limit is 100 MB": b"version https://git-lfs",
    }
    for index, (message, data) in enumerate(contents.items()):
        (tmp_path / f"bad{index}").write_bytes(data)
        run.check_refused(f"bad{index}.*{message}", tmp_path / f"bad{index}")
    run.check_refused("nowhere is missing", tmp_path / "nowhere")
    run.check_refused("cannot be a dict", run.state)


def test_checkpoint_of_another_model_is_refused(build, tmp_path):
    run = build()
    wrong = save(run.state | {"11.weight": torch.zeros(256, 1024)}, tmp_path / "wrong")
    run.check_refused(r"'11.weight' has the shape \[256, 1024\] in .*wrong.*\[512, 512\]", wrong)
    del run.state["11.bias"]
    run.check_refused(r"short does not hold '11.bias'", save(run.state, tmp_path / "short"))
    run.offload().check_refused("offloaded already")


def test_inconsistent_index_is_refused(build, tmp_path):
    run = build()
    shards = run.shard(tmp_path)["weight_map"]
    indices = {
        "'0.bias' in 'a.safetensors', which does not hold": shards | {"0.bias": "a.safetensors"},
        "'0.bias' in 'gone', which is not a file": shards | {"0.bias": "gone"},
        "not a file inside its folder": {"0.bias": f"../{tmp_path.name}/b.safetensors"},
        'no "weight_map"': {"0.bias": 3},
    }
    path = tmp_path / "index.json"
    for message, weight_map in indices.items():
        path.write_text(json.dumps({"weight_map": weight_map}))
        run.check_refused(f"index.json.*{message}", path)
    path.write_text("{,")
    run.check_refused("index.json is not valid JSON", path)


def in_another_process(code):
    """Since this one would announce its write."""

    def change(path):
        if os.name == "nt":
            return exec(code, {"path": path})
        script = f"import pathlib, sys; path = pathlib.Path(sys.argv[1]); {code}"
        return subprocess.run([sys.executable, "-c", script, path], check=True)

    return change


CHANGES = {
    "shrink": in_another_process("import os; os.truncate(path, 1 << 20)"),
    "rewrite": in_another_process("path.write_bytes(bytes(path.stat().st_size))"),
    "overwrite": in_another_process(
        "f = path.open('r+b'); f.seek(1 << 20); f.write(bytes(8 << 20))"
    ),
}


@pytest.mark.parametrize("passes", [0, 4])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_file_that_changes_gives_an_error_or_the_old_values(build, change, passes):
    run = build()
    os.utime(run.path, (1e9, 1e9))
    with run.path.open("r+b") if os.name != "nt" else nullcontext():  # so there is no notice
        run.offload().check(passes)
    if os.name == "nt":
        with pytest.raises(PermissionError):
            change(run.path)
        return run.check(2)
    change(run.path)
    readers = [run.check, run.check, run.model[11].weight.tolist, lambda: aimdo.restore(run.model)]
    for read in readers:
        with pytest.raises(aimdo.AimdoError, match=r"weight' at byte \d+ of .*model\.safetensors"):
            read()
    return None


def test_file_that_is_moved_away_and_replaced_gives_the_old_values(build, tmp_path):
    run = build().offload()
    run.path.rename(tmp_path / "old")
    save({name: tensor * 0 for name, tensor in run.state.items()}, run.path)
    run.check(4)


@torch.no_grad()
def test_rnn_with_a_forward_of_its_own_is_read_in_and_stays(card, tmp_path):
    class Customised(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0]

    plain = Customised(128, 128)
    path = save(plain.state_dict(), tmp_path / "model.safetensors")
    model = aimdo.offload(Customised(128, 128, device="meta"), checkpoint=path)
    x = torch.randn(3, 128, device=card.device)
    assert torch.equal(model(x), plain.to(card.device)(x))
    assert set(aimdo.stats(model).kept_names) == {"weight_ih_l0", "weight_hh_l0"}
