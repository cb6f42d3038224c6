"""Models whose loaders compute their weights from the file, which aimdo leaves to the device."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from diffusers import FluxTransformer2DModel
from transformers import AutoModelForCausalLM

from benchmarks.gauges import GB, ram_bytes, sampling
from benchmarks.gguf_files import write_gguf
from benchmarks.workloads import flux, llama
from benchmarks.workloads.parts import Workload, forward, written

DEPTH = (10, 18)  # of FLUX's 19 and 38 blocks, so that the file has 24 GB
POOL_BLOCKS = 1 << 16


def _with_private_ram(job, files, load):
    """A workload's options. The usual peak includes the file's own pages, which are not private."""
    watching, samples = ExitStack(), []

    def load_and_watch():
        if job.run.is_ours:
            samples.append(watching.enter_context(sampling(partial(ram_bytes, "RssAnon"))))
        return load()

    def more_figures(model, timer, figures):
        watching.close()
        [private], size = samples, sum(path.stat().st_size for path in files)
        return {
            "file_gb": size / GB,
            "private_over_file": (private[-1] - private[0]) / size,
            "peak_over_file": (max(private) - private[0]) / size,
        }

    return {"load": load_and_watch, "more_figures": more_figures}


def float32(job):
    """A float32 folder, run in bfloat16."""

    def write(path):
        model = flux.build(list(map(min, job.depth, DEPTH)), job.simulated).to(job.device).float()
        for parameter in model.parameters():
            parameter.data *= 1.001  # or the cast would have nothing to round
        model.save_pretrained(path, max_shard_size="2GB")

    folder = written(job, "float32", write)
    load = partial(FluxTransformer2DModel.from_pretrained, folder, dtype=torch.bfloat16)
    options = _with_private_ram(job, list(folder.iterdir()), load)
    return Workload(None, forward(flux.make_inputs(job.device)), **options)


def _pool():
    blocks = np.random.default_rng(0).integers(0, 256, (POOL_BLOCKS, 144), "u1")
    blocks[:, :4] = np.float16([1e-4, 7.5e-4]).view("u1")  # which centres the values on zero
    return blocks


def _blocks_of(name, weight):
    """Their numbers in the pool."""
    return np.random.default_rng(list(name.encode())).integers(
        0, POOL_BLOCKS, weight.numel() // 256
    )


def _write_q4_k(job, path):
    from gguf import MODEL_ARCH, GGMLQuantizationType, get_tensor_name_map

    model, pool = llama.build(sum(job.depth), job.simulated, "meta"), _pool()
    config = model.config
    names = get_tensor_name_map(MODEL_ARCH.LLAMA, config.num_hidden_layers)

    def stored(name, weight):
        if weight.ndim == 1:
            return np.ones(weight.shape, "f4"), None
        return pool[_blocks_of(name, weight)].reshape(len(weight), -1), GGMLQuantizationType.Q4_K

    settings = {
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "context_length": config.max_position_embeddings,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_dimension_count": config.head_dim,
        "vocab_size": config.vocab_size,
    }
    weights = model.state_dict().items()
    tensors = ((names.get_name(key, [".weight"]), stored(key, each)) for key, each in weights)
    write_gguf(path, "llama", tensors, **settings)


def _as_the_library_loads_it(job):
    """In seconds, where the library takes minutes. A check does use the library."""
    from gguf import GGMLQuantizationType, dequantize

    model = llama.build(sum(job.depth), job.simulated, job.device)
    pool = torch.from_numpy(dequantize(_pool(), GGMLQuantizationType.Q4_K)).to(job.device)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.fill_(1)
            continue
        values = pool[torch.from_numpy(_blocks_of(name, weight)).to(job.device)]
        if ".q_proj." in name or ".k_proj." in name:  # GGUF interleaves each head's two halves
            values = values.view(-1, model.config.head_dim // 2, 2, weight.shape[1]).swapaxes(1, 2)
        weight.copy_(values.reshape(weight.shape))
    return model


def _warm_libraries(job):
    """On a plain layer. What the GPU's libraries take of RAM, they take without aimdo too."""
    model = llama.build(1, job.simulated, job.device)
    llama.generating(job, model).step(model)
    del model
    torch.cuda.empty_cache()


def gguf(job):
    """Llama-3-8B as Q4_K, under transformers."""
    path = written(job, "llama.gguf", partial(_write_q4_k, job))
    _warm_libraries(job)

    def load():
        if job.run.offloader == "plain" and not job.check:
            return _as_the_library_loads_it(job)
        options = {"gguf_file": path.name, "dtype": torch.bfloat16}
        model = AutoModelForCausalLM.from_pretrained(path.parent, **options)
        model.generation_config.eos_token_id = None
        return model

    return llama.generating(job, None, **_with_private_ram(job, [path], load))
