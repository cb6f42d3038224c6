"""Models as they are published. Each format's own library writes its files, and loads them."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from diffusers import BitsAndBytesConfig, FluxTransformer2DModel, GGUFQuantizationConfig
from transformers import AutoModelForCausalLM

from benchmarks.gguf_files import write_gguf
from benchmarks.mixture import model as qwen
from benchmarks.workloads import flux, llama
from benchmarks.workloads.parts import Workload, forward, written

MIXTURE_LAYERS = 8  # of Qwen3-30B-A3B's 48


def _bf16_folder(job):
    return written(
        job, "bf16", lambda path: flux.build(job.depth, job.simulated).save_pretrained(path)
    )


def _loader(folder):
    return partial(FluxTransformer2DModel.from_pretrained, folder, dtype=torch.bfloat16)


def _loading(job, load):
    return Workload(None, forward(flux.make_inputs(job.device)), load)


def checkpoint(job):
    """aimdo fills an empty model, where in the other workloads it runs the library's loader."""
    folder = _bf16_folder(job)
    work = _loading(job, _loader(folder))
    if job.run.is_ours:
        work.model, work.checkpoint = flux.build_empty(job.depth, job.simulated), folder
    return work


def bf16(job):
    return _loading(job, _loader(_bf16_folder(job)))


def fp8(job):
    folder = _bf16_folder(job)

    def load():
        model = _loader(folder)()
        model.enable_layerwise_casting(torch.float8_e4m3fn, compute_dtype=torch.bfloat16)
        return model

    return _loading(job, load)


def nf4(job):
    load = _loader(_bf16_folder(job))
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    folder = written(job, "nf4", lambda to: load(quantization_config=config).save_pretrained(to))
    return _loading(job, _loader(folder))


def _write_q8_0(job, path):
    from gguf import GGMLQuantizationType, quantize

    def quantise(value):
        kind = GGMLQuantizationType.Q8_0 if value.ndim == 2 else GGMLQuantizationType.F32
        return quantize(value.float().numpy(), kind), kind

    tensors = flux.build(job.depth, job.simulated).state_dict()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        write_gguf(path, "flux", zip(tensors, pool.map(quantise, tensors.values()), strict=True))


def gguf(job):
    load = partial(
        FluxTransformer2DModel.from_single_file,
        str(written(job, "flux.gguf", partial(_write_q8_0, job))),
        config=str(_bf16_folder(job)),
        quantization_config=GGUFQuantizationConfig(compute_dtype=torch.bfloat16),
        dtype=torch.bfloat16,
    )
    return _loading(job, load)


def mixture(job):
    """Its file has a tensor for each expert, which transformers fuses as it loads."""

    def write(path):
        model = qwen.build(False, "cpu", min(MIXTURE_LAYERS, sum(job.depth)), job.simulated)
        model.save_pretrained(path, max_shard_size="4GB")

    load = partial(AutoModelForCausalLM.from_pretrained, written(job, "mixture", write))
    return llama.generating(job, None, load=load)
