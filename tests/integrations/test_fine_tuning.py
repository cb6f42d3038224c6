"""Whole models, trained through the libraries on a card that is far too small."""

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import aimdo
from support.training import Residual, agree, clip, train, width_for
from zoo import language_model

pytestmark = pytest.mark.spills

TOKENS = torch.randint(128, (12, 6), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row.tolist(), "labels": row.tolist()} for row in TOKENS]


def llama(card):
    width = width_for(card)
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 3}
    return language_model(**sizes, tie_word_embeddings=True).train()


def arguments_for(card, folder, **options):
    usual = {"max_steps": 3, "learning_rate": 1e-3, "disable_tqdm": True, "report_to": []}
    usual |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    return {"output_dir": folder, "use_cpu": card.device.type == "cpu"} | usual | options


def test_trainer_saves_and_resumes(card, tmp_path):
    def run(model):
        options = arguments_for(card, tmp_path, save_steps=2, gradient_checkpointing=True)
        losses = []
        for checkpoint in (None, tmp_path / "checkpoint-2"):
            arguments = transformers.TrainingArguments(**options)
            trainer = transformers.Trainer(model, arguments, train_dataset=ROWS)
            losses.append(trainer.train(checkpoint and str(checkpoint)).training_loss)
        return losses, (tmp_path / "checkpoint-2/model.safetensors").read_bytes()

    agree(card, llama(card), run, free_units=18)


@pytest.mark.slow
def test_trl(card, tmp_path):
    import datasets
    import tokenizers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, ".": 1}, "?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=".")

    def run(model):
        arguments = trl.SFTConfig(**arguments_for(card, tmp_path, save_strategy="no"))
        rows = datasets.Dataset.from_list(ROWS)
        trainer = trl.SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
        return trainer.train().training_loss

    agree(card, llama(card), run, free_units=18)


@pytest.mark.slow
def test_lightning(card, tmp_path):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def run(model):
        lightning.Trainer(
            accelerator=card.device.type,
            devices=1,
            max_steps=3,
            accumulate_grad_batches=2,
            gradient_clip_val=1.0,
            default_root_dir=tmp_path,
            logger=False,
            enable_progress_bar=False,
        ).fit(Task(model), torch.utils.data.DataLoader(TOKENS, batch_size=2))

    agree(card, llama(card), run, free_units=18)
    assert card.context.spilling.transfers.moved_bytes


def test_8_bit_adam(card):
    import bitsandbytes

    def run(model):
        optimiser = bitsandbytes.optim.AdamW8bit(model.parameters())
        return train(card, model, optimiser, batches=2, after_backward=clip)

    agree(card, Residual(2 * width_for(card), depth=4), run, free_units=24)


@pytest.mark.hub
@pytest.mark.slow
def test_pretrained_model_with_a_quarter_of_the_memory_that_it_needs(card):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = ["Offloading may cost time, but it never changes a result."]
    batch = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")

    def run(model):
        optimiser, losses = torch.optim.AdamW(model.train().parameters(), lr=1e-4), []
        for _ in range(3):
            loss = model(**batch.to(card.device), labels=batch["input_ids"]).loss
            loss.backward()
            clip(model)
            optimiser.step()
            optimiser.zero_grad()
            losses.append(loss.item())
        return losses

    plain = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(card.device)
    expected = run(plain)
    assert expected[2] < expected[0]
    model = aimdo.load(AutoModelForCausalLM, name, dtype=torch.float32)
    # Its gradients and AdamW's state take three times as much again.
    card.leave_free(aimdo.stats(model).weight_bytes)
    with card.counting_tensors():
        assert run(model) == expected
    card.give_back()
    assert all(map(torch.equal, model.parameters(), plain.parameters()))
