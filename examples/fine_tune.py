"""Trains all of a language model on a text file. Neither it nor its state need fit in VRAM."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import aimdo

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="Qwen/Qwen2.5-1.5B", help="name or folder")
parser.add_argument("--text", type=Path, required=True, help="the file to learn, in UTF-8")
parser.add_argument("--tokens", type=int, default=1024, help="in a batch")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", default="tuned", help="the folder to save the model in")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
tokens = tokenizer(options.text.read_text("utf-8"), return_tensors="pt")["input_ids"]
batches = [each for each in tokens.split(options.tokens, dim=1) if each.numel() > 1]
if not batches:
    parser.error(f"{options.text} has no text to learn")

model = aimdo.load(AutoModelForCausalLM, options.model).train()  # in place of from_pretrained
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4)

for step in range(options.steps):
    batch = batches[step % len(batches)].to(model.device)
    loss = model(batch, labels=batch, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()
    optimiser.zero_grad()
    print(f"step {step + 1}: loss {loss.item():.4f}")

model.save_pretrained(options.output)
tokenizer.save_pretrained(options.output)
print(aimdo.stats(model))
