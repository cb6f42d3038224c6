"""Answers a prompt with a transformers model that need not fit in VRAM."""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer

import aimdo

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="Qwen/Qwen2.5-7B-Instruct", help="name or folder")
parser.add_argument("--prompt", default="Why is the sky blue?")
parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
model = aimdo.load(AutoModelForCausalLM, options.model)  # in place of from_pretrained

chat = [{"role": "user", "content": options.prompt}]
inputs = tokenizer.apply_chat_template(
    chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
).to(model.device)
output = model.generate(**inputs, max_new_tokens=options.tokens, do_sample=False)

print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
print(aimdo.stats(model))
