"""Small models in each published format, in files that the format's own library writes.

Each function writes one to a folder, and returns how its users load it and call it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import diffusers
import gguf
import numpy as np
import pytest
import torch
from diffusers.loaders.single_file_utils import (
    convert_flux_transformer_checkpoint_to_diffusers as convert,
)
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import aimdo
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


def kept_weights(model):
    """Qwen-Image also holds two tables of frequencies, as plain attributes."""
    return [name for name in aimdo.stats(model).kept_names if not name.endswith("_freqs")]


def randn(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(device)


def logits(model, device):
    return model(torch.tensor([[5, 6, 7, 90]], device=device)).logits


def wide_llama():
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 5}
    return language_model(**sizes, vocab_size=256).bfloat16()


def write_gguf(path, architecture, tensors, kind=QUANTS.Q8_0, describe=None):
    writer = gguf.GGUFWriter(path, architecture)
    if describe:
        describe(writer)
    for name, value in tensors.items():
        stored = kind if value.ndim > 1 and value.shape[-1] % 256 == 0 else QUANTS.F32
        if stored == QUANTS.Q4_K:  # which the package cannot quantise to
            blocks = np.random.default_rng(0).integers(0, 256, (value.numel() // 256, 144), "u1")
            blocks[:, :4] = np.float16([1e-4, 7e-4]).view("u1")
            data = blocks.reshape(*value.shape[:-1], -1)
        elif stored == QUANTS.IQ4_NL:  # nor to this, whose blocks are laid out as those of Q4_0
            data = gguf.quantize(value.numpy() / 16, QUANTS.Q4_0)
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


def write_dit(folder, heads=4, layers=6):
    sizes = {"num_attention_heads": heads, "attention_head_dim": 64, "num_embeds_ada_norm": 200}
    saved = diffusers.DiTTransformer2DModel(num_layers=layers, sample_size=4, **sizes)
    saved.bfloat16().save_pretrained(folder)
    return str(folder)


def denoise(model, device):
    step, label = torch.tensor([[9], [1]], device=device)
    return model(randn(device, 1, 4, 4, 4).bfloat16(), step, label).sample


def layerwise_fp8(folder):
    def load(path):
        model = diffusers.DiTTransformer2DModel.from_pretrained(path, dtype=torch.bfloat16)
        model.enable_layerwise_casting(torch.float8_e4m3fn, compute_dtype=torch.bfloat16)
        return model

    return Published(load, write_dit(folder), denoise)


def diffusers_bitsandbytes(folder, saved=False, **config):
    def load(path, **options):
        """The library insists on a GPU, which bitsandbytes does not need."""
        quantisers = diffusers.quantizers.bitsandbytes
        kinds = (quantisers.BnB4BitDiffusersQuantizer, quantisers.BnB8BitDiffusersQuantizer)
        with pytest.MonkeyPatch.context() as patch:
            for kind in () if torch.cuda.is_available() else kinds:
                patch.setattr(kind, "validate_environment", lambda *args, **kwargs: None)
                patch.setattr(kind, "update_device_map", lambda *args: {"": "cpu"})
            architecture = diffusers.DiTTransformer2DModel
            return architecture.from_pretrained(path, dtype=torch.bfloat16, **options)

    def options():
        return {"quantization_config": diffusers.BitsAndBytesConfig(**config)}

    published = Published(load, write_dit(folder / "full", heads=8, layers=3), denoise, options)
    if not saved:
        return published
    published.load_plain().save_pretrained(folder / "small")
    return Published(load, str(folder / "small"), denoise)


def mixture(folder, **saving):
    """The file has a tensor for each expert, and the model holds them fused."""
    sizes = {"moe_intermediate_size": 128, "num_experts": 8, "num_experts_per_tok": 2}
    language_model("qwen3_moe", **sizes, vocab_size=128).save_pretrained(folder, **saving)
    return Published(AutoModelForCausalLM, str(folder), logits)


def flux_in_its_original_layout(folder, quantised=False):
    """Its loader renames every tensor, splits the fused ones, and swaps the halves of one."""

    def call(model, device):
        shapes = ((1, 4, 64), (1, 3, 256), (1, 256), (1,))
        inputs = [randn(device, *shape).to(model.dtype) for shape in shapes]
        return model(*inputs, randn(device, 4, 3), randn(device, 3, 3)).sample

    def load(path, **options):
        """The library's conversion has the real model's width written into it."""
        code = convert.__code__
        constants = tuple(256 if each == 3072 else each for each in code.co_consts)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(convert, "__code__", code.replace(co_consts=constants))
            return architecture.from_single_file(path, **options)

    architecture = diffusers.FluxTransformer2DModel
    sizes = {"joint_attention_dim": 256, "pooled_projection_dim": 256, "num_attention_heads": 2}
    architecture(num_layers=3, num_single_layers=2, **sizes).save_config(folder)
    layers = {"img_in": (1, 1 / 4), "txt_in": (1, 1), "final_layer.linear": (1 / 4, 1)}
    layers["final_layer.adaLN_modulation.1"] = (2, 1)
    layers |= {f"{n}_in.{side}_layer": (1, 1) for n in ("time", "vector") for side in ("in", "out")}
    norms = []
    for block in (f"double_blocks.{i}.{side}" for i in range(3) for side in ("img", "txt")):
        layers |= {f"{block}_mod.lin": (6, 1), f"{block}_attn.qkv": (3, 1)}
        layers |= {f"{block}_attn.proj": (1, 1), f"{block}_mlp.0": (4, 1), f"{block}_mlp.2": (1, 4)}
        norms.append(f"{block}_attn")
    for block in ("single_blocks.0", "single_blocks.1"):
        layers |= {f"{block}.modulation.lin": (3, 1), f"{block}.linear1": (7, 1)}
        layers[f"{block}.linear2"] = (1, 5)
        norms.append(block)
    tensors = {f"{n}.norm.{k}_norm.scale": torch.rand(128) for n in norms for k in ("query", "key")}
    for name, (rows, columns) in layers.items():
        layer = torch.nn.Linear(int(256 * columns), int(256 * rows))
        tensors |= {f"{name}.{key}": value for key, value in layer.state_dict().items()}
    if quantised:
        path = write_gguf(folder / "model.gguf", "flux", tensors)
        return Published(load, path, call, partial(gguf_options, folder))
    save_file(tensors, path := str(folder / "flux.safetensors"))
    return Published(load, path, call, lambda: {"config": str(folder)})


def describe_decoder(config, writer):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_context_length(64)
    writer.add_vocab_size(config.vocab_size)


def language_gguf(folder, architecture, model, describe, kind, **options):
    arch = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(arch, model.config.num_hidden_layers), {}
    for key, value in model.state_dict().items():
        prefix, _, stack = key.partition(".mlp.experts.")
        parts = stack.removesuffix("_proj").split("_")
        for part, rows in zip(parts, value.chunk(len(parts), 1) if stack else (), strict=False):
            tensors[f"blk.{prefix.split('.')[-1]}.ffn_{part}_exps.weight"] = rows.contiguous()
        if not stack:
            tensors[names.get_name(key, [".weight"])] = value
    write_gguf(folder / "model.gguf", architecture, tensors, kind, describe)
    options["gguf_file"] = "model.gguf"
    return Published(AutoModelForCausalLM, str(folder), logits, options.copy)


def llama_gguf(folder, kind=QUANTS.Q8_0, experts=0, **options):
    """transformers widens it in numpy as it loads, and moves some rows."""
    sizes = {"moe_intermediate_size": 768, "num_experts": experts, "num_experts_per_tok": 2}
    model = language_model("qwen3_moe", **sizes, vocab_size=256) if experts else None
    model = model or language_model(vocab_size=256, intermediate_size=1536)
    config = model.config

    def describe(writer):
        describe_decoder(config, writer)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(config.hidden_size // config.num_attention_heads)
        if experts:
            writer.add_key_length(config.hidden_size // config.num_attention_heads)
            writer.add_expert_count(experts)
            writer.add_expert_used_count(2)

    architecture = "qwen3moe" if experts else "llama"
    return language_gguf(folder, architecture, model, describe, kind, **options)


def lfm2_gguf(folder):
    """One that transformers widens in torch, unless it has kernels for the blocks."""
    sizes = {"vocab_size": 256, "intermediate_size": 1536, "num_key_value_heads": 4}
    model = language_model("lfm2", **sizes, block_auto_adjust_ff_dim=False)
    config = model.config

    def describe(writer):
        describe_decoder(config, writer)
        writer.add_head_count_kv([config.num_key_value_heads] * config.num_hidden_layers)
        writer.add_layer_norm_rms_eps(config.norm_eps)
        writer.add_rope_freq_base(1e6)
        writer.add_token_list([f"t{number}" for number in range(256)])
        writer.add_shortconv_l_cache(config.conv_L_cache)

    return language_gguf(folder, "lfm2", model, describe, QUANTS.Q8_0)


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
QUANTISED = {
    "gguf_q8_0": diffusers_gguf,
    "gguf_q4_k": partial(diffusers_gguf, kind=QUANTS.Q4_K),
    "nf4": partial(bitsandbytes, **NF4),
    "nf4_saved": partial(bitsandbytes, saved=True, bnb_4bit_use_double_quant=True, **NF4),
    "int8": partial(bitsandbytes, load_in_8bit=True),
    "int8_saved": partial(bitsandbytes, saved=True, load_in_8bit=True),
    "diffusers_nf4": partial(diffusers_bitsandbytes, **NF4),
    "diffusers_nf4_saved": partial(diffusers_bitsandbytes, saved=True, **NF4),
    "diffusers_int8": partial(diffusers_bitsandbytes, load_in_8bit=True),
    "w4a16": partial(compressed_tensors, scheme="W4A16"),
    "fp8_dynamic": partial(compressed_tensors, scheme="FP8_DYNAMIC"),
    "layerwise_fp8": layerwise_fp8,
}
