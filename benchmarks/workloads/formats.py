"""Writes each format's files with its own library, and says how its users load them."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import accelerate
import gguf
import torch
from diffusers import BitsAndBytesConfig, FluxTransformer2DModel, GGUFQuantizationConfig
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from benchmarks.common import harness, workload

# Qwen3-30B-A3B's layers. It has 48 of them.
MIXTURE = {"head_dim": 128, "num_hidden_layers": 8}


def _write_q8_0(model, path):
    def quantise(value):
        is_matrix = value.ndim == 2
        kind = gguf.GGMLQuantizationType.Q8_0 if is_matrix else gguf.GGMLQuantizationType.F32
        return gguf.quantize(value.float().numpy(), kind), kind

    writer, tensors = gguf.GGUFWriter(path, "flux"), model.state_dict()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for name, (data, kind) in zip(tensors, pool.map(quantise, tensors.values()), strict=True):
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _write_nf4(folder):
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    loader(folder, "bf16")(quantization_config=nf4).save_pretrained(folder / "nf4")


def _write_mixture(folder):
    with accelerate.init_empty_weights():
        model = AutoModelForCausalLM.from_config(Qwen3MoeConfig(**MIXTURE), dtype=torch.bfloat16)
    workload.fill(model).save_pretrained(folder / "mixture", max_shard_size="4GB")


def write(job):
    folder, formats = Path(job["folder"]), set(job["formats"])
    if formats - {"mixture"}:
        model = workload.build(*job["depth"])
        model.save_pretrained(folder / "bf16")
        if "gguf" in formats:
            _write_q8_0(model, folder / "flux.gguf")
        del model
    if "nf4" in formats:
        _write_nf4(folder)
    if "mixture" in formats:
        _write_mixture(folder)
    os.sync()
    return {}


def _with_fp8_casting(load):
    model = load()
    model.enable_layerwise_casting(torch.float8_e4m3fn, compute_dtype=torch.bfloat16)
    return model


def loader(folder, name):
    if name == "mixture":
        return partial(AutoModelForCausalLM.from_pretrained, folder / name)
    if name == "fp8":
        return partial(_with_fp8_casting, loader(folder, "bf16"))
    if name == "gguf":
        return partial(
            FluxTransformer2DModel.from_single_file,
            str(folder / "flux.gguf"),
            config=str(folder / "bf16"),
            quantization_config=GGUFQuantizationConfig(compute_dtype=torch.bfloat16),
            dtype=torch.bfloat16,
        )
    return partial(FluxTransformer2DModel.from_pretrained, folder / name, dtype=torch.bfloat16)


if __name__ == "__main__":
    harness.serve(write)
