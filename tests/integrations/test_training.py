"""LoRA training, as people run it."""

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import aimdo
from formats import QUANTISED, Published, logits, wide_llama
from support.models import streaming

pytestmark = pytest.mark.usefixtures("no_cpu_repacking")


def bfloat16(folder):
    wide_llama().save_pretrained(folder)
    return Published(AutoModelForCausalLM, str(folder), logits)


def adapted(base):
    torch.manual_seed(0)
    return peft.get_peft_model(base, peft.LoraConfig(r=64, target_modules=["q_proj", "o_proj"]))


def trainable(model):
    return [each for each in model.parameters() if each.requires_grad]


def test_adapters_that_are_there_before_offloading_stay_on_the_device(card, caplog):
    aimdo.configure(vram_limit="12MiB")
    model = aimdo.offload(adapted(wide_llama()))
    assert min(each.nbytes for each in trainable(model)) >= 64 << 10
    assert {(type(each), each.device) for each in trainable(model)} == {
        (torch.nn.Parameter, card.device)
    }
    assert all("lora" in name for name in aimdo.stats(model).kept_names)
    assert "aimdo" not in caplog.text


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
