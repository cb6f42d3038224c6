"""Saving a model that runs from its files, in the ways that libraries offer."""

import contextlib
import shutil
import sys

import accelerate
import huggingface_hub
import peft
import pytest
import safetensors.torch
import torch
import transformers
from diffusers import FluxTransformer2DModel
from transformers import AutoModelForCausalLM, modeling_utils

import aimdo
from aimdo_core.device.device import Device
from aimdo_core.memory.file import File, Safety
from aimdo_core.modules.inventory import weights_of
from aimdo_core.sources.extent import Extent
from aimdo_core.weights import saving
from formats import QUANTISED
from support import saving_memory, windows_branch
from support.files import gives_notice, in_shell, without_notice
from support.models import run_python
from support.windows_branch import logits_of, moved
from zoo import language_model

EXPERTS = {
    "num_hidden_layers": 2,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
}
MODELS = {
    "tied": lambda: language_model(tie_word_embeddings=True, num_hidden_layers=2),
    "mixture": lambda: language_model("qwen3_moe", **EXPERTS),
}
SAVERS = {
    "whole": lambda model, to: model.save_pretrained(to),
    "shards": lambda model, to: model.save_pretrained(to, max_shard_size="1MB"),
    "as it is": lambda model, to: model.save_pretrained(to, save_original_format=False),
    "save_model": lambda model, to: safetensors.torch.save_model(model, to / "model"),
    "save_file": lambda model, to: safetensors.torch.save_file(model.model.state_dict(), to / "a"),
    "hub": lambda model, to: huggingface_hub.save_torch_model(model.model, to),
    "accelerate": lambda model, to: accelerate.utils.save(
        model.model.state_dict(), to / "model", safe_serialization=True
    ),
}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in MODELS}
    for name, folder in folders.items():
        MODELS[name]().save_pretrained(folder, max_shard_size="3MB")
    return folders


def pair_from(folder, card, loader=AutoModelForCausalLM, **options):
    """There is room for all of it, so that any upload is one too many."""
    plain = moved(loader.from_pretrained(folder, **options), card.device)
    return plain, aimdo.load(loader, folder, **options)


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def saved(model, save, folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    save(model, folder)
    files = files_in(folder)
    assert files
    return files


@torch.no_grad()
def read_all(model):
    return torch.stack([weight.sum() for weight in model.parameters() if weight.dim() > 1])


@contextlib.contextmanager
def undisturbed(model, run):
    """Its weights stay where they are, on the host and on the device."""
    expected, weights = run(), weights_of([model])
    run()
    before, sources = aimdo.stats(model), [each.source for each in weights]
    assert before.resident_bytes == before.weight_bytes > 0
    yield
    assert torch.equal(run(), expected)
    assert aimdo.stats(model).uploaded_bytes == before.uploaded_bytes
    assert all(each.source is source for each, source in zip(weights, sources, strict=True))
    files = {source.file for source in sources if isinstance(source, Extent)}
    assert Safety.COPIED not in {file.safety for file in files}


def check_savers(plain, model, card, folder, savers=SAVERS):
    with undisturbed(model, lambda: logits_of(model, card.device)):
        for name in savers:
            files = [saved(each, SAVERS[name], folder / "saved") for each in (plain, model)]
            assert files[0] == files[1], name


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("way", ["usual", "no lease", "Windows", "cast", "cast later", "in RAM"])
def test_files_are_the_plain_models_and_no_weight_moves(
    card, published, tmp_path, monkeypatch, kind, way
):
    folder, options = published[kind], {"dtype": torch.bfloat16} if way == "cast" else {}
    if way == "Windows":
        monkeypatch.setattr(modeling_utils, "sys", windows_branch.WindowsSys())
    with contextlib.ExitStack() as stack:
        for path in folder.glob("*.safetensors") if way == "no lease" else ():
            stack.enter_context(without_notice(path))
        plain, model = pair_from(folder, card, **options)
    if way == "cast later":
        plain.half(), model.half()
    if way == "in RAM":
        aimdo.offload(aimdo.restore(model))
    check_savers(plain, model, card, tmp_path, SAVERS if way == "usual" else ["shards"])


@pytest.mark.parametrize("kind", MODELS)
def test_torch_save_gives_the_file_of_the_plain_model_on_the_cpu(card, published, tmp_path, kind):
    def save(model, to):
        torch.save(model.state_dict(), to / "model.pt")

    plain, model = pair_from(published[kind], card)
    with undisturbed(model, lambda: logits_of(model, card.device)):
        file = saved(model, save, tmp_path / "saved")
    small = [each for each in model.parameters() if not hasattr(each, "_weight")]
    for each in plain.parameters():  # a file says where each tensor was
        each.data = each.data if each.nbytes <= max(t.nbytes for t in small) else each.data.cpu()
    assert file == saved(plain, save, tmp_path / "saved")


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "1MB", "safe_serialization": False}])
def test_diffusers(card, tmp_path, options):
    sizes = {"num_attention_heads": 2, "joint_attention_dim": 64, "pooled_projection_dim": 64}
    FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes).save_pretrained(
        tmp_path / "first"
    )
    plain, model = pair_from(tmp_path / "first", card, FluxTransformer2DModel)
    with undisturbed(model, lambda: read_all(model)):
        for name, each in {"plain": plain, "ours": model}.items():
            each.save_pretrained(tmp_path / name, **options)
    if options and card.device.type != "cpu":  # such a file says where each tensor was
        for name in ("plain", "ours"):
            saved = type(plain).from_pretrained(tmp_path / name, use_safetensors=False)
            saved.save_pretrained(tmp_path / name / "again")
        tmp_path.joinpath("plain/again/config.json").unlink()
        assert (
            files_in(tmp_path / "plain/again").items() <= files_in(tmp_path / "ours/again").items()
        )
    else:
        assert files_in(tmp_path / "ours") == files_in(tmp_path / "plain")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_model_that_moves_to_the_cpu_is_saved_from_its_files(card, published, tmp_path, dtype):
    if not gives_notice(tmp_path):
        pytest.skip("this file system grants no leases")
    plain, model = (each.to(dtype) for each in pair_from(published["mixture"], card))
    count = len(weights_of([model]))
    files = [saved(each.cpu(), SAVERS["shards"], tmp_path / "saved") for each in (plain, model)]
    assert files[0] == files[1]
    assert (model.device.type, model.dtype) == ("cpu", dtype)
    aimdo.offload(model)
    assert [each.source.takes_ram for each in weights_of([model])] == [False] * count
    expected = logits_of(plain.to(card.device), card.device)
    assert torch.equal(logits_of(model, card.device), expected)


@pytest.mark.usefixtures("no_cpu_repacking")
def test_quantised_model(card, tmp_path):
    source = QUANTISED["nf4_saved"](tmp_path / "first")
    plain = source.on_device(card)
    model = aimdo.load(source.loader, source.path, **source.options())
    with undisturbed(model, lambda: source.call(model, card.device)):
        files = [saved(each, SAVERS["as it is"], tmp_path / "saved") for each in (plain, model)]
    assert files[0] == files[1]


def test_merged_adapter_leaves_the_other_weights_in_their_file(card, published, tmp_path):
    def merged(base):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(base, config).merge_and_unload()

    plain, model = map(merged, pair_from(published["tied"], card))
    check_savers(plain, model, card, tmp_path, ["shards"])
    # peft takes the embedding's address, which on the simulator is one in RAM.
    in_ram = {
        each.name.split(".")[-2] for each in weights_of([model.model.layers]) if each.is_in_ram
    }
    assert in_ram == {"q_proj"}


def test_trainers_checkpoint(card, published, tmp_path):
    def train(model, folder):
        model.requires_grad_(False).model.norm.requires_grad_(True)
        arguments = transformers.TrainingArguments(
            folder, max_steps=2, save_steps=1, use_cpu=card.device.type == "cpu", report_to=[]
        )
        rows = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 8
        transformers.Trainer(model, arguments, train_dataset=rows).train()
        return (folder / "checkpoint-2/model.safetensors").read_bytes()

    plain, model = pair_from(published["tied"], card)
    with undisturbed(model, lambda: read_all(model)):
        assert train(model, tmp_path / "ours") == train(plain, tmp_path / "plain")


@pytest.mark.skipif(sys.platform != "linux", reason="Windows refuses the writer")
@pytest.mark.parametrize("notice", [True, False])
@pytest.mark.parametrize("in_place", [False, True], ids=["replacing", "as safetensors 0.7 writes"])
def test_saving_over_the_files_that_it_runs_from(
    card, published, tmp_path, monkeypatch, notice, in_place
):
    folder = shutil.copytree(published["mixture"], tmp_path / "model")
    with contextlib.ExitStack() as stack:
        for path in () if notice else folder.glob("*.safetensors"):
            stack.enter_context(without_notice(path))
        plain, model = pair_from(folder, card)
    expected = saved(plain, SAVERS["shards"], tmp_path / "plain")
    if in_place:
        monkeypatch.delattr(safetensors, "TensorSpec")
        for path in list(folder.glob("*.safetensors")):
            (tmp_path / "former").hardlink_to(path)
            safetensors.torch.save_file({}, path)
            in_shell(': > "$0"; rm "$0"', tmp_path / "former")
    for size in ("3MB", "1MB"):
        model.save_pretrained(folder, max_shard_size=size)
    assert files_in(folder) == expected
    assert torch.equal(logits_of(model, card.device), logits_of(plain, card.device))


def test_shard_that_ram_cannot_hold_is_refused(card, published, tmp_path, monkeypatch):
    model = aimdo.load(AutoModelForCausalLM, published["mixture"])
    monkeypatch.setattr(Device, "system_has_ram_for", lambda *_: False)
    with pytest.raises(aimdo.ExhaustedError, match="max_shard_size"):
        model.save_pretrained(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="Windows refuses the writer")
@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_write_during_a_save_whose_notice_came_too_late_is_an_error(
    card, tmp_path, monkeypatch, save
):
    language_model().save_pretrained(tmp_path)
    with without_notice(path := tmp_path / "model.safetensors"):
        state = aimdo.load(AutoModelForCausalLM, tmp_path).lm_head.state_dict()
    view = saving.FileView.of

    def view_and_write(run):
        in_shell('dd if=/dev/zero of="$0" bs=1M count=1 conv=notrunc status=none', path)
        return view(run)

    monkeypatch.setattr(File, "safety", Safety.GUARDED)
    monkeypatch.setattr(saving.FileView, "of", view_and_write)
    with pytest.raises(aimdo.CheckpointError, match="written to"):
        save(state, tmp_path / "saved")


@pytest.mark.slow
def test_peak_is_one_shard_and_nothing_stays(card, tmp_path):
    saving_memory.write(tmp_path)
    result = run_python("-m", "support.saving_memory", tmp_path, HF_HUB_DISABLE_PROGRESS_BARS="1")
    shutil.rmtree(tmp_path)
    print(result.stdout)
    assert result.returncode == 0, result.stderr[-3000:]
