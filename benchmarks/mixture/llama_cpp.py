"""llama.cpp on the same shape. It computes the experts that do not fit on the processor."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import gguf
import torch

from benchmarks.common import harness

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
    writer = gguf.GGUFWriter(path, "qwen3moe")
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
    for name, value in settings.items():
        getattr(writer, f"add_{name}")(value)
    shapes = {"token_embd": (WORDS, WIDTH), "output": (WORDS, WIDTH), "output_norm": (WIDTH,)}
    shapes |= {f"blk.{at}.{name}": shape for at in range(layers) for name, shape in LAYER.items()}
    pool = (torch.randn(WORDS * WIDTH // 16) * 0.02).bfloat16().repeat(16)
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", torch.ones(shape).numpy())
        else:
            data = pool[: torch.Size(shape).numel()].view(shape).view(torch.uint8).numpy()
            writer.add_tensor(f"{name}.weight", data, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(program, path, layers):
    """Seconds for a token, and for a long prompt."""
    command = [program, "-m", path, "-ngl", 99, "-ncmoe", max(0, layers - LAYERS_ON_GPU)]
    command += ["-t", os.cpu_count(), "-p", 2048, "-ub", 2048, "-n", 32, "-r", 2, "-o", "json"]
    prompt, decoding = json.loads(subprocess.check_output([*map(str, command)]))
    return {
        "generate()": {"seconds": 1 / decoding["avg_ts"]},
        "prompt": {"seconds": prompt["avg_ns"] / 1e9},
    }


def measure(job):
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "model.gguf"), job["layers"])
        return run(job["llama_bench"], path, job["layers"])


if __name__ == "__main__":
    harness.serve(measure)
