"""Libraries that rewrite a model after it has been loaded."""

import copy
import gc

import bitsandbytes
import diffusers
import lightning
import peft
import pytest
import torch
from optimum import quanto
from torch import nn
from torchao import quantization

import aimdo
from aimdo_core.modules.inventory import kept_on_device
from support.models import MIB, streaming
from zoo import language_model, prompt

LIMIT = 4 * MIB


def wan():
    sizes = {"num_attention_heads": 4, "attention_head_dim": 64, "text_dim": 64, "ffn_dim": 768}
    return diffusers.WanTransformer3DModel(num_layers=7, **sizes).eval()


def torchao_int8(model):
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(set_inductor_config=False))


def quanto_int8(model):
    quanto.quantize(model, weights=quanto.qint8)
    quanto.freeze(model)


def nf4(model):
    """As scripts do that swap bitsandbytes' layers in themselves."""
    for name, old in list(model.blocks.named_modules()):
        if type(old) is nn.Linear:
            new = bitsandbytes.nn.LinearNF4(old.in_features, old.out_features)
            new.load_state_dict(old.state_dict())
            model.blocks.set_submodule(name, new)
            new.to(old.weight.device)


def fuse(model):
    model.fuse_qkv_projections()


def fuse_and_quantise(model):
    fuse(model)
    torchao_int8(model)


def large_adapter(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=128, target_modules=["to_q", "to_k"], init_lora_weights=False)
    model.add_adapter(config)


SLOWER = [pytest.param(each, marks=pytest.mark.slow) for each in (torchao_int8, nf4, large_adapter)]


@pytest.mark.parametrize("change", [quanto_int8, fuse_and_quantise, *SLOWER])
@pytest.mark.usefixtures("no_cpu_repacking")
def test_model_never_has_to_fit_while_it_changes(card, tmp_path, change, no_gradients):
    wan().save_pretrained(tmp_path)
    plain = diffusers.WanTransformer3DModel.from_pretrained(tmp_path).to(card.device)
    change(plain)
    aimdo.configure(vram_limit=LIMIT)
    model, kept = aimdo.load(diffusers.WanTransformer3DModel, tmp_path), []

    def look(part, name, new):
        if name == "weight":
            kept.append(sum(kept_on_device(model).values()))

    with nn.modules.module.register_module_parameter_registration_hook(look):
        change(model)
    assert max(*kept, aimdo.stats(model).kept_bytes) <= 1.25 * MIB
    shapes = ((1, 16, 1, 4, 4), (1,), (1, 3, 64))
    inputs = [torch.rand(shape, device=card.device) for shape in shapes]
    with streaming(model):
        for _ in range(3):
            assert torch.equal(model(*inputs).sample, plain(*inputs).sample)
    assert aimdo.stats(model).kept_bytes <= LIMIT / 16


@pytest.mark.gpu
@pytest.mark.spills
def test_wan_of_8_gb_is_fused_and_quantised_with_3_gib_free(card, tmp_path, no_gradients):
    kind, options = diffusers.WanTransformer3DModel, {"torch_dtype": torch.bfloat16}
    with torch.device(card.device):
        kind(num_layers=11).bfloat16().save_pretrained(tmp_path)  # the 14B's blocks
    shapes = ((1, 16, 2, 32, 32), (1,), (1, 64, 4096))
    inputs = [torch.rand(shape, device=card.device).bfloat16() for shape in shapes]
    plain = kind.from_pretrained(tmp_path, device_map="cuda", **options)
    fuse_and_quantise(plain)
    expected = plain(*inputs).sample
    del plain
    gc.collect()
    card.leave_free(3 << 30)
    torch.cuda.reset_peak_memory_stats()
    aimdo.configure(spill=False)  # which would hide weights that gather
    model = aimdo.load(kind, tmp_path, **options)
    assert aimdo.stats(model).weight_bytes > 8e9
    fuse_and_quantise(model)
    with streaming(model):
        for _ in range(3):
            assert torch.equal(model(*inputs).sample, expected)
    assert expected.isfinite().all()
    assert aimdo.stats(model).kept_bytes < 16 * MIB
    print(f"torch's peak was {torch.cuda.max_memory_allocated() >> 20} MiB", aimdo.stats(model))


class Task(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model, self.seen = model.requires_grad_(False).train(), []
        model.model.layers[-1].requires_grad_(True)

    def training_step(self, batch, index):
        return self.model(batch, labels=batch).loss

    def validation_step(self, batch, index):
        loss = self.training_step(batch, index)
        self.seen.append((loss.item(), aimdo.stats(self.model).weight_bytes))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.model.model.layers[-1].parameters())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("whole", [False, True], ids=["its model", "the task"])
def test_lightning_fits_and_validates_and_fits_again(card, whole):
    plain = Task(language_model())
    task, batches = copy.deepcopy(plain), torch.utils.data.DataLoader(prompt(card).cpu())
    aimdo.configure(vram_limit=LIMIT)
    size = aimdo.stats(aimdo.offload(task if whole else task.model)).weight_bytes
    for each in (plain, task) * 2:
        trainer = lightning.Trainer(
            max_epochs=2, accelerator=card.device.type, devices=1, barebones=True
        )
        trainer.fit(each, batches)
        trainer.validate(each, batches, verbose=False)
    assert size > LIMIT
    assert task.seen == [(loss, size) for loss, _ in plain.seen]
    assert len({loss for loss, _ in task.seen}) == 2
