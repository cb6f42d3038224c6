"""Every tensor and every file is accounted for, and what is refused is called by its name."""

import gc
import io
import json
import tracemalloc

import pytest
import torch
from torch import nn

import aimdo
from support.models import MIB, save, stack, write_safetensors


@pytest.fixture
def state(card):
    return stack(2, MIB // 16).state_dict()


def load(path, model=None):
    return aimdo.offload(model or stack(2, MIB // 16).to("meta"), checkpoint=path)


def refusal(path, model=None):
    with pytest.raises(aimdo.CheckpointError) as caught:
        load(path, model)
    message = str(caught.value).replace(str(path), "")
    del caught
    gc.collect()  # the error's frames hold the file open, and Windows then lets nobody change it
    return message


def holds(model, state):
    return all(torch.equal(value.cpu(), state[key]) for key, value in model.state_dict().items())


def save_shards(state, index):
    shards = {name: f"part-{number}.safetensors" for number, name in enumerate(state)}
    for name, shard in shards.items():
        save({name: state[name]}, index.with_name(shard))
    index.write_text(json.dumps({"weight_map": shards}))


@pytest.mark.parametrize(
    "extra", ["0.weight_scale", "1.scale_weight", "0.weight.absmax", "0.lora.A"]
)
def test_unused_tensor_of_a_layer_is_refused(state, tmp_path, extra):
    message = refusal(save(state | {extra: torch.ones(1)}, tmp_path / "file"))
    assert repr(extra) in message
    assert "through aimdo.load, without a checkpoint" in message


def test_other_unused_tensors_are_reported(state, tmp_path, caplog):
    extras = {"logit_scale": torch.ones(1), "0.num_batches_tracked": torch.ones(1)}
    assert holds(load(save(state | extras, tmp_path / "file")), state)
    assert "does not use 2 of the tensors" in caplog.text


def test_shards_count_whatever_their_index_says(state, tmp_path):
    save_shards(state, tmp_path / "model.safetensors.index.json")
    first, shard = {"0.weight": state["0.weight"]}, tmp_path / "part-0.safetensors"
    save(first | {"0.weight_scale": torch.ones(1)}, shard)
    assert "scale" in refusal(tmp_path)
    save(first | {"1.bias": state["1.bias"] + 1}, shard)
    assert "different values for '1.bias'" in refusal(tmp_path)
    save(first | {"1.bias": state["1.bias"]}, shard)
    assert holds(load(tmp_path), state)


def test_copies_of_a_tied_weight_must_agree(state, tmp_path):
    model = stack(2, MIB // 16).to("meta")
    model[1].weight = model[0].weight
    state["1.weight"] = state["0.weight"].clone()
    same = save(state, tmp_path / "same")
    state["1.weight"][-1, -1] += 1
    assert "untied" in refusal(save(state, tmp_path / "other"), model)
    assert torch.equal(load(same, model)[1].weight.cpu(), state["0.weight"])


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_renamed_tensor_is_not_taken_for_a_tied_or_a_missing_one(state, tmp_path, device):
    state["old.1.weight"] = state.pop("1.weight")
    message = refusal(save(state, tmp_path / "file"), stack(2, MIB // 16).to(device))
    assert "renames or fuses" in message
    assert "tie_weights" not in message


def test_four_bit_floats_are_read_in_pairs_and_never_cast(card, tmp_path):
    header = {"weight": {"dtype": "F4", "shape": [2, 8], "data_offsets": [0, 8]}}
    path = write_safetensors(tmp_path / "file", header, bytes(range(8)))
    assert "quantised" in refusal(path, nn.Linear(4, 2, bias=False, device="meta"))
    model = nn.Module()
    model.register_buffer("weight", torch.empty(2, 4, dtype=torch.float4_e2m1fn_x2, device="meta"))
    assert load(path, model).weight.view(torch.uint8).flatten().tolist() == list(range(8))


@pytest.mark.parametrize("index", ["a.safetensors.index.fp16.json", "A.SAFETENSORS.INDEX.JSON"])
def test_only_index_is_found_whatever_its_name(state, tmp_path, index):
    save_shards(state, tmp_path / index)
    (tmp_path / f"._{index}").write_bytes(b"\0\5\x16\7")
    assert holds(load(tmp_path), state)


def test_variant_beside_another_is_not_guessed_at(state, tmp_path):
    save(state, tmp_path / "MODEL.BF16.SAFETENSORS")
    (tmp_path / "._MODEL.BF16.SAFETENSORS").write_bytes(b"\0\5\x16\7")
    assert holds(load(tmp_path), state)
    save_shards(state, tmp_path / "model.safetensors.index.fp16.json")
    assert "several checkpoints" in refusal(tmp_path)


def pickled(**options):
    file = io.BytesIO()
    torch.save({"a": torch.ones(1)}, file, **options)
    return file.getvalue()


def test_other_formats_are_named_alone_and_in_a_folder(card, tmp_path):
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
    files = [
        ("a.PTH", pickled(), "torch.save"),
        ("a.ckpt", pickled(_use_new_zipfile_serialization=False), "pickle"),
        ("a.safetensors", pickled(), "torch.save"),
        ("a.gguf", b"GGUF\3" + bytes(99), "GGUF file"),
        ("a.onnx", b"\x08\x09\x12\x07pytorch", "ONNX"),
        ("a.bin", pointer, "git lfs pull"),
        ("a.safetensors.index.json", pointer, "git lfs pull"),
        ("a.safetensors", b"\n<!DOCTYPE html><html>", "HTML"),
        ("a.safetensors", b"Entry not found", "is text"),
    ]
    for name, content, words in files:
        path = tmp_path / name
        path.write_bytes(content)
        for message in (refusal(path), refusal(tmp_path)):
            assert words in message
            assert "not a whole" not in message
        path.unlink()


@pytest.mark.parametrize(
    ("start", "end"),
    [(b'{"__metadata__":{"a":[', b"]}}"), (b'{"a":{"shape":[', b"]}}"), (b"[", b"]")],
)
def test_huge_bad_header_or_index_takes_little_memory(card, tmp_path, start, end):
    text = start + b"{}," * MIB + b"{}" + end
    (tmp_path / "index.json").write_bytes(text)
    for path in (write_safetensors(tmp_path / "file", text), tmp_path / "index.json"):
        tracemalloc.start()
        try:
            refusal(path)
            assert tracemalloc.get_traced_memory()[1] < 4 * len(text)
        finally:
            tracemalloc.stop()
