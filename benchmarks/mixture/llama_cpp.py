"""llama.cpp on the same shape. It computes the experts that do not fit on the processor."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import torch

from benchmarks.gguf_files import write_gguf
from benchmarks.mixture.model import LAYERS

WIDTH, EXPERT_WIDTH, EXPERTS, CHOSEN, WORDS = 2048, 768, 128, 8, 151936
HEAD, HEADS, KEY_HEADS = 128, 32, 4
# A layer's experts take 1.125 GiB, so this leaves 16 GiB about 1 GiB to work in.
LAYERS_ON_GPU = 10
LAYER = {
    "attn_norm": (WIDTH,),
    "ffn_norm": (WIDTH,),
    "attn_q_norm": (HEAD,),
    "attn_k_norm": (HEAD,),
    "attn_q": (HEADS * HEAD, WIDTH),
    "attn_k": (KEY_HEADS * HEAD, WIDTH),
    "attn_v": (KEY_HEADS * HEAD, WIDTH),
    "attn_output": (WIDTH, HEADS * HEAD),
    "ffn_gate_inp": (EXPERTS, WIDTH),
    "ffn_gate_exps": (EXPERTS, EXPERT_WIDTH, WIDTH),
    "ffn_up_exps": (EXPERTS, EXPERT_WIDTH, WIDTH),
    "ffn_down_exps": (EXPERTS, WIDTH, EXPERT_WIDTH),
}


def write(path, layers):
    from gguf import GGMLQuantizationType

    settings = {
        "block_count": layers,
        "context_length": 32768,
        "embedding_length": WIDTH,
        "feed_forward_length": 3 * WIDTH,
        "expert_feed_forward_length": EXPERT_WIDTH,
        "expert_count": EXPERTS,
        "expert_used_count": CHOSEN,
        "head_count": HEADS,
        "head_count_kv": KEY_HEADS,
        "key_length": HEAD,
        "value_length": HEAD,
        "layer_norm_rms_eps": 1e-6,
        "vocab_size": WORDS,
        "tokenizer_model": "none",
    }
    shapes = {"token_embd": (WORDS, WIDTH), "output": (WORDS, WIDTH), "output_norm": (WIDTH,)}
    shapes |= {f"blk.{at}.{name}": shape for at in range(layers) for name, shape in LAYER.items()}
    pool = (torch.randn(WORDS * WIDTH // 16) * 0.02).bfloat16().repeat(16)

    def encode(shape):
        if len(shape) == 1:
            return torch.ones(shape).numpy(), None
        data = pool[: torch.Size(shape).numel()].view(shape).view(torch.uint8)
        return data.numpy(), GGMLQuantizationType.BF16

    tensors = ((f"{name}.weight", encode(shape)) for name, shape in shapes.items())
    write_gguf(path, "qwen3moe", tensors, **settings)


def measure(job, what):
    """The seconds for a "token", or for a long "prompt"."""
    layers = min(LAYERS, sum(job.depth))
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "model.gguf"), layers)
        command = [
            job.llama_bench,
            "-m",
            path,
            "-ngl",
            99,
            "-ncmoe",
            max(0, layers - LAYERS_ON_GPU),
        ]
        command += ["-t", os.cpu_count(), "-p", 2048, "-ub", 2048, "-n", 32, "-r", 2, "-o", "json"]
        prompt, decoding = json.loads(subprocess.check_output([*map(str, command)]))
    return {"seconds": {"token": 1 / decoding["avg_ts"], "prompt": prompt["avg_ns"] / 1e9}[what]}
