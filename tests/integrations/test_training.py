"""LoRA training, as people run it. test_fine_tuning.py trains whole models."""

import weakref
from unittest import mock

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import aimdo
from formats import QUANTISED, Published, logits, wide_llama
from support.models import MIB, streaming

pytestmark = pytest.mark.usefixtures("no_cpu_repacking")


def bfloat16(folder):
    wide_llama().save_pretrained(folder)
    return Published(AutoModelForCausalLM, str(folder), logits)


def adapted(base):
    torch.manual_seed(0)
    return peft.get_peft_model(base, peft.LoraConfig(r=64, target_modules=["q_proj", "o_proj"]))


def trainable(model):
    return [each for each in model.parameters() if each.requires_grad]


def test_adapters_that_are_there_before_offloading_are_weights_like_the_rest(card):
    aimdo.configure(vram_limit="12MiB")
    model = aimdo.offload(adapted(wide_llama()))
    assert min(each.nbytes for each in trainable(model)) >= 64 << 10
    assert not aimdo.stats(model).kept_names


def train(model, folder, card, **options):
    tokens = torch.randint(128, (12, 6), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=3,
        save_steps=2,
        learning_rate=1e-2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        use_cpu=card.device.type == "cpu",
        disable_tqdm=True,
        report_to=[],
        **options,
    )
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:2])
    return trainer.train().training_loss, trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize(
    ("write", "adapt_first", "options"),
    [
        (bfloat16, True, {"gradient_checkpointing": True, "bf16": True}),
        (bfloat16, False, {}),
        (QUANTISED["nf4_saved"], False, {"gradient_checkpointing": True, "bf16": True}),
        (QUANTISED["int8"], True, {}),
    ],
)
def test_trainer(card, tmp_path, write, adapt_first, options):
    published = write(tmp_path)

    def prepared(base):
        return adapted(base if write is bfloat16 else peft.prepare_model_for_kbit_training(base))

    plain = prepared(published.on_device(card))
    expected = train(plain, tmp_path / "plain", card, **options)
    aimdo.configure(vram_limit="4MiB" if write is QUANTISED["nf4_saved"] else "8MiB")
    if adapt_first:
        model = aimdo.offload(prepared(published.load_plain()))
    else:
        model = prepared(aimdo.load(published.loader, published.path, **published.options()))
    with streaming(model):
        assert train(model, tmp_path / "ours", card, **options) == expected
    assert all(map(torch.equal, trainable(model), trainable(plain)))
    assert all(each.any() for each in trainable(model))
    saved = [
        tmp_path / name / "checkpoint-2/adapter_model.safetensors" for name in ("plain", "ours")
    ]
    assert saved[0].read_bytes() == saved[1].read_bytes()


@pytest.mark.parametrize("name", ["gguf_q4_k", "layerwise_fp8"])
def test_quantised_base_keeps_no_widened_weight_for_the_backward_pass(card, tmp_path, name):
    def gradient(model):
        """Of a vector that is added to the first layer's result, and how many weights are wide."""
        first = next(
            each for each in model.modules() if isinstance(each, (torch.nn.Linear, torch.nn.Conv2d))
        )
        shift, made = torch.zeros((), device=card.device, requires_grad=True), weakref.WeakSet()
        alive = []
        hook = first.register_forward_hook(lambda layer, inputs, output: output + shift)

        def linear(x, weight, bias=None):
            offloaded = getattr(weight, "_weight", None)
            if shared := offloaded and offloaded.shared:
                made.add(shared.storage)
            elif type(weight) is torch.Tensor and weight.nbytes >= MIB:  # others are not offloaded
                made.add(weight.untyped_storage())
            alive.append(len(made))
            return stock(x, weight, bias)

        stock = torch.nn.functional.linear
        with mock.patch("torch.nn.functional.linear", linear):
            loss = published.call(model.requires_grad_(False), card.device).float().square().sum()
        alive.append(len(made))
        loss.backward()
        hook.remove()
        return shift.grad, alive

    published = QUANTISED[name](tmp_path)
    expected, _ = gradient(published.on_device(card))
    aimdo.configure(vram_limit="4MiB")
    model = aimdo.load(published.loader, published.path, **published.options())
    ours, alive = gradient(model)
    assert expected.any()
    assert torch.equal(ours, expected)
    assert (max(alive), alive[-1]) == (1, 0)
