"""Flux models with random weights, where a ComfyUI with that base folder looks for them."""

import json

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
    def __init__(self, folder, *shape, seed=0):
        self.folder = folder
        self.layers, self.norms = flux_layers(*shape)
        generator = torch.Generator().manual_seed(seed)
        size = min(
            POOL_ELEMENTS, 64 * max(map(torch.Size.numel, map(torch.Size, self.layers.values())))
        )
        self._pool = (torch.randn(size, generator=generator) * 0.02).bfloat16()
        self._draws = 0

    def draw(self, *shape, pool=None):
        """A view, which passes for a tensor of its own: safetensors refuses any that share."""
        pool, self._draws = self._pool if pool is None else pool, self._draws + 1
        start = self._draws * 1009 % (len(pool) // 4)
        piece = pool[start:].view(-1)[: torch.Size(shape).numel()]
        return torch.frombuffer(piece.view(torch.uint8).numpy(), dtype=pool.dtype).view(shape)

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
        scale = self._pool.abs().max().float() / most
        codes = (self._pool.float() / scale).to(dtype)
        for layer in (layer for layer in self.layers if "_blocks." in layer):
            tensors[f"{layer}.weight_scale"] = scale * (1 + self.draw().float())
            tensors[f"{layer}.weight"] = self.draw(*self.layers[layer], pool=codes)
            tensors[f"{layer}.comfy_quant"] = torch.tensor(list(mark), dtype=torch.uint8)
        self.save(tensors, f"diffusion_models/{name}")

    def write_gguf(self, name):
        """The blocks' matrices are Q8_0, and the others float16."""
        import gguf

        q8_0 = gguf.GGMLQuantizationType.Q8_0
        values, size = gguf.GGML_QUANT_SIZES[q8_0]
        blocks = torch.from_numpy(gguf.quantize(self._pool.float().view(-1, values).numpy(), q8_0))
        writer = gguf.GGUFWriter(self.path(f"diffusion_models/{name}.gguf"), "flux")
        for key, tensor in self.tensors().items():
            if tensor.ndim == 1 or "_blocks." not in key:
                writer.add_tensor(
                    key, (tensor.float() if tensor.ndim == 1 else tensor.half()).numpy()
                )
            else:
                data = self.draw(len(tensor), tensor.shape[1] // values * size, pool=blocks)
                writer.add_tensor(key, data.numpy(), raw_dtype=q8_0)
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
