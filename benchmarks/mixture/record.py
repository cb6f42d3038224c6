"""Records how a pretrained mixture routes the text that it writes. Needs no GPU."""

from collections import defaultdict

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS_PER_SUBJECT = 256
SUBJECTS = [
    "Write a long story about a lighthouse keeper who finds a door in the sea.",
    "Write a Python class for a red-black tree, with insertion, deletion and tests.",
    "Prove, step by step, that there are infinitely many primes, and then solve x^3 - 7x + 6 = 0.",
    "Erkläre ausführlich die Ursachen und Folgen des Dreißigjährigen Krieges.",
    "Draft a long contract for the lease of a shop, with numbered clauses.",
    "请详细介绍光合作用的过程。",
    "Give a detailed recipe for a dinner of three courses, with a shopping list.",
    "Explain in depth how central banks fight inflation, and what can go wrong.",
]


def record():
    """The chosen experts, by subject, token, layer and rank."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    chats = [[{"role": "user", "content": subject}] for subject in SUBJECTS]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    chosen = defaultdict(list)
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(lambda layer, args: chosen[layer].append(args[1]))
    torch.manual_seed(0)
    count = TOKENS_PER_SUBJECT + 1  # the first comes from the prompt's pass
    model.generate(**prompts, min_new_tokens=count, max_new_tokens=count, do_sample=True)
    return torch.stack([torch.stack(steps[1:], 1) for steps in chosen.values()], 2).to(torch.uint8)
