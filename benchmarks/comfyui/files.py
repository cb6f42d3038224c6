"""Flux models with random weights, where a ComfyUI with that base folder looks for them."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import torch
from safetensors.torch import save_file

POOL_ELEMENTS = 1 << 27


def flux_layers(width, doubles, singles, text_width=4096):
    """The output and input size of each linear layer, and the prefixes of the attention norms."""
    layers = {
        "img_in": (width, 64),
        "txt_in": (width, text_width),
        "final_layer.linear": (64, width),
    }
    layers["final_layer.adaLN_modulation.1"], norms = (2 * width, width), []
    for name, size in {"time_in": 256, "guidance_in": 256, "vector_in": 768}.items():
        layers |= {f"{name}.in_layer": (width, size), f"{name}.out_layer": (width, width)}
    double = {
        "mod.lin": (6, 1),
        "attn.qkv": (3, 1),
        "attn.proj": (1, 1),
        "mlp.0": (4, 1),
        "mlp.2": (1, 4),
    }
    single = {"modulation.lin": (3, 1), "linear1": (7, 1), "linear2": (1, 5)}
    blocks = [
        (f"double_blocks.{i}.{side}_", double, "attn.")
        for i in range(doubles)
        for side in ("img", "txt")
    ]
    for prefix, parts, attention in blocks + [
        (f"single_blocks.{i}.", single, "") for i in range(singles)
    ]:
        layers |= {
            prefix + name: (rows * width, columns * width)
            for name, (rows, columns) in parts.items()
        }
        norms += [f"{prefix}{attention}norm.{kind}_norm" for kind in ("query", "key")]
    return layers, norms


class Files:
    def __init__(self, folder, *shape):
        self.folder = folder
        self.layers, self.norms = flux_layers(*shape)
        generator = torch.Generator().manual_seed(0)
        size = min(
            POOL_ELEMENTS, 64 * max(map(torch.Size.numel, map(torch.Size, self.layers.values())))
        )
        self._pool = (torch.randn(size, generator=generator) * 0.02).bfloat16()
        self._start = 0

    def draw(self, *shape):
        self._start = (self._start + 1009) % (len(self._pool) // 4)
        return self._pool[self._start :][: torch.Size(shape).numel()].view(shape).clone()

    def path(self, name):
        path = self.folder / "models" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def save(self, tensors, name):
        save_file(tensors, self.path(f"{name}.safetensors"))

    def tensors(self):
        tensors = {f"{norm}.scale": 1 + self.draw(128) for norm in self.norms}
        for name, size in self.layers.items():
            tensors |= {f"{name}.weight": self.draw(*size), f"{name}.bias": self.draw(size[0])}
        return tensors

    def write_plain(self, name, dtype=torch.bfloat16):
        tensors = {key: tensor.to(dtype) for key, tensor in self.tensors().items()}
        self.save(tensors, f"diffusion_models/{name}")

    def write_quantised(self, name, form):
        """With a scale for each of the blocks' matrices, as comfy-kitchen reads them."""
        dtype, most = {
            "float8_e4m3fn": (torch.float8_e4m3fn, 448),
            "int8_tensorwise": (torch.int8, 127),
        }[form]
        tensors, mark = self.tensors(), json.dumps({"format": form}).encode()
        for layer in (layer for layer in self.layers if "_blocks." in layer):
            weight = tensors[f"{layer}.weight"].float()
            scale = tensors[f"{layer}.weight_scale"] = weight.abs().max() / most
            tensors[f"{layer}.weight"] = (weight / scale).to(dtype)
            tensors[f"{layer}.comfy_quant"] = torch.tensor(list(mark), dtype=torch.uint8)
        self.save(tensors, f"diffusion_models/{name}")

    def write_gguf(self, name):
        """The blocks' matrices are Q8_0, and the others float16."""
        import gguf

        def quantise(pair):
            kind = "F32" if pair[1].ndim == 1 else "Q8_0" if "_blocks." in pair[0] else "F16"
            kind = gguf.GGMLQuantizationType[kind]
            return pair[0], gguf.quantize(pair[1].float().numpy(), kind), kind

        writer = gguf.GGUFWriter(self.path(f"diffusion_models/{name}.gguf"), "flux")
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for key, data, kind in pool.map(quantise, self.tensors().items()):
                writer.add_tensor(key, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def write_lora(self, name, endings=("qkv", "linear1")):
        lora = {}
        for layer, (rows, columns) in self.layers.items():
            if layer.endswith(endings):
                lora[f"diffusion_model.{layer}.lora_up.weight"] = self.draw(rows, 16)
                lora[f"diffusion_model.{layer}.lora_down.weight"] = self.draw(16, columns)
        self.save(lora, f"loras/{name}")
