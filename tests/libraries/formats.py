"""Small models in each published format, in files that the format's own library writes.

Each function writes one to a folder, and returns how its users load it and call it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import diffusers
import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from zoo import language_model

QUANTS = gguf.GGMLQuantizationType


@dataclass
class Published:
    loader: Callable
    path: str
    call: Callable
    # Made anew for each load, since loaders change their configurations.
    options: Callable = field(default=dict)

    def load_plain(self):
        return getattr(self.loader, "from_pretrained", self.loader)(self.path, **self.options())

    def on_device(self, card):
        """bitsandbytes' models are there already, and some refuse to be moved."""
        model = self.load_plain()
        return model if model.device == card.device else model.to(card.device)


def randn(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(device)


def logits(model, device):
    return model(torch.tensor([[5, 6, 7, 90]], device=device)).logits


def wide_llama():
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 5}
    return language_model(**sizes, vocab_size=128).bfloat16()


def write_gguf(path, architecture, tensors, kind=QUANTS.Q8_0, describe=None):
    writer = gguf.GGUFWriter(path, architecture)
    if describe:
        describe(writer)
    for name, value in tensors.items():
        stored = kind if value.ndim == 2 and value.shape[1] % 256 == 0 else QUANTS.F32
        if stored == QUANTS.Q4_K:  # which the package cannot quantise to
            blocks = np.random.default_rng(0).integers(0, 256, (value.numel() // 256, 144), "u1")
            blocks[:, :4] = np.float16([1e-4, 7e-4]).view("u1")
            data = blocks.reshape(len(value), -1)
        else:
            data = gguf.quantize(value.numpy(), stored)
        writer.add_tensor(name, data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def gguf_options(folder):
    config = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
    return {"config": str(folder), "quantization_config": config}


def diffusers_gguf(folder, kind=QUANTS.Q8_0):
    def call(model, device):
        image, text = randn(device, 1, 4, 256), randn(device, 1, 3, 256)
        step = torch.ones(1, device=device)
        return model(image, text, timestep=step, img_shapes=[(1, 2, 2)]).sample

    architecture = diffusers.QwenImageTransformer2DModel
    sizes = {"num_attention_heads": 2, "attention_head_dim": 128, "joint_attention_dim": 256}
    saved = architecture(in_channels=256, num_layers=6, **sizes)
    saved.save_config(folder)
    path = write_gguf(folder / "model.gguf", "qwen_image", saved.state_dict(), kind)
    return Published(architecture.from_single_file, path, call, partial(gguf_options, folder))


def bitsandbytes(folder, saved=False, **config):
    def options():
        return {"quantization_config": BitsAndBytesConfig(**config)}

    wide_llama().save_pretrained(folder / "full")
    published = Published(AutoModelForCausalLM, str(folder / "full"), logits, options)
    if not saved:
        return published
    published.load_plain().save_pretrained(folder / "small")
    return Published(AutoModelForCausalLM, str(folder / "small"), logits)


def compressed_tensors(folder, scheme):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    saved = wide_llama()
    config = QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(saved, config)
    for layer in saved.modules():
        if hasattr(layer, "weight_scale"):
            layer.weight_scale.data.fill_(0.01)
    compressor = ModelCompressor.from_pretrained_model(saved)
    compressor.compress_model(saved)
    saved.save_pretrained(folder)
    compressor.update_config(folder)
    return Published(AutoModelForCausalLM, str(folder), logits)


def layerwise_fp8(folder):
    def load(path):
        model = diffusers.DiTTransformer2DModel.from_pretrained(path, dtype=torch.bfloat16)
        model.enable_layerwise_casting(torch.float8_e4m3fn, compute_dtype=torch.bfloat16)
        return model

    def call(model, device):
        step, label = torch.tensor([[9], [1]], device=device)
        return model(randn(device, 1, 4, 4, 4).bfloat16(), step, label).sample

    sizes = {"num_attention_heads": 4, "attention_head_dim": 64, "num_embeds_ada_norm": 200}
    saved = diffusers.DiTTransformer2DModel(num_layers=6, sample_size=4, **sizes)
    saved.bfloat16().save_pretrained(folder)
    return Published(load, str(folder), call)


def mixture(folder, **saving):
    """The file has a tensor for each expert, and the model holds them fused."""
    sizes = {"moe_intermediate_size": 128, "num_experts": 8, "num_experts_per_tok": 2}
    language_model("qwen3_moe", **sizes, vocab_size=128).save_pretrained(folder, **saving)
    return Published(AutoModelForCausalLM, str(folder), logits)


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
QUANTISED = {
    "gguf_q8_0": diffusers_gguf,
    "gguf_q4_k": partial(diffusers_gguf, kind=QUANTS.Q4_K),
    "nf4": partial(bitsandbytes, **NF4),
    "nf4_saved": partial(bitsandbytes, saved=True, bnb_4bit_use_double_quant=True, **NF4),
    "int8": partial(bitsandbytes, load_in_8bit=True),
    "int8_saved": partial(bitsandbytes, saved=True, load_in_8bit=True),
    "w4a16": partial(compressed_tensors, scheme="W4A16"),
    "fp8_dynamic": partial(compressed_tensors, scheme="FP8_DYNAMIC"),
    "layerwise_fp8": layerwise_fp8,
}
