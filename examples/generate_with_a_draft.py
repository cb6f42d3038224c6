"""Speculative decoding: a model that streams checks several drafted tokens in each pass."""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer

import aimdo

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="Qwen/Qwen2.5-7B-Instruct", help="name or folder")
parser.add_argument(
    "--draft",
    default="Qwen/Qwen2.5-0.5B-Instruct",
    help='a small model with the same tokenizer, or "prompt" to draft by looking in the prompt',
)
parser.add_argument("--prompt", default="Why is the sky blue?")
parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
model = aimdo.load(AutoModelForCausalLM, options.model)
if options.draft == "prompt":  # for answers that quote it, such as summaries and edits
    drafting = {"prompt_lookup_num_tokens": 8}
else:  # it runs most often, so it is the one that stays resident
    drafting = {"assistant_model": aimdo.load(AutoModelForCausalLM, options.draft)}

passes = []
model.register_forward_hook(lambda *_: passes.append(1))
chat = [{"role": "user", "content": options.prompt}]
inputs = tokenizer.apply_chat_template(
    chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
).to(model.device)
output = model.generate(**inputs, max_new_tokens=options.tokens, do_sample=False, **drafting)

answer = output[0, inputs["input_ids"].shape[1] :]
print(tokenizer.decode(answer, skip_special_tokens=True))
print(f"{len(answer)} tokens took {len(passes)} passes of the large model.")
