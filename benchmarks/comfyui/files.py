"""Flux and Wan models with random weights, where a ComfyUI with that base folder looks for them."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from safetensors.torch import save_file

from benchmarks.gguf_files import write_gguf

from .server import PAIR

POOL_ELEMENTS = 1 << 27
# The output and input size of a block's linear layers, in widths.
DOUBLE = {"mod.lin": (6, 1), "attn.qkv": (3, 1), "attn.proj": (1, 1)}
DOUBLE |= {"mlp.0": (4, 1), "mlp.2": (1, 4)}
SINGLE = {"modulation.lin": (3, 1), "linear1": (7, 1), "linear2": (1, 5)}
QUANTISED = {"float8_e4m3fn": (torch.float8_e4m3fn, 448), "int8_tensorwise": (torch.int8, 127)}


def flux_layers(width, doubles, singles, text_width=4096):
    """The output and input size of each linear layer, and the prefixes of the attention norms."""
    layers, norms = {"img_in": (width, 64), "txt_in": (width, text_width)}, []
    layers["final_layer.linear"] = (64, width)
    layers["final_layer.adaLN_modulation.1"] = (2 * width, width)
    for name, size in {"time_in": 256, "guidance_in": 256, "vector_in": 768}.items():
        layers |= {f"{name}.in_layer": (width, size), f"{name}.out_layer": (width, width)}
    sides = [f"double_blocks.{i}.{side}_" for i in range(doubles) for side in ("img", "txt")]
    blocks = [(prefix, DOUBLE, "attn.") for prefix in sides]
    blocks += [(f"single_blocks.{i}.", SINGLE, "") for i in range(singles)]
    for prefix, parts, attention in blocks:
        for name, (rows, columns) in parts.items():
            layers[prefix + name] = (rows * width, columns * width)
        norms += [f"{prefix}{attention}norm.{kind}_norm" for kind in ("query", "key")]
    return layers, norms


def wan_layers(width, blocks):
    """As `flux_layers`, but for the projection of time, which is larger than the pool."""
    inner = width * 27 // 10
    layers = {"text_embedding.0": (width, 4096), "time_embedding.0": (width, 256)}
    layers |= dict.fromkeys(("text_embedding.2", "time_embedding.2"), (width, width))
    layers, norms = layers | {"head.head": (64, width)}, []
    for block in (f"blocks.{i}" for i in range(blocks)):
        layers |= {f"{block}.ffn.0": (inner, width), f"{block}.ffn.2": (width, inner)}
        norms.append(f"{block}.norm3")
        for attention in (f"{block}.self_attn", f"{block}.cross_attn"):
            layers |= {f"{attention}.{name}": (width, width) for name in "qkvo"}
            norms += [f"{attention}.norm_{name}" for name in "qk"]
    return layers, norms


class Files:
    def __init__(self, folder, *shape, seed=0, describe=flux_layers):
        self.folder = folder
        self.layers, self.norms = describe(*shape)
        generator = torch.Generator().manual_seed(seed)
        size = min(
            POOL_ELEMENTS, 64 * max(rows * columns for rows, columns in self.layers.values())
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

    def linears(self, pool=None):
        tensors = {}
        for name, size in self.layers.items():
            tensors |= {
                f"{name}.weight": self.draw(*size, pool=pool),
                f"{name}.bias": self.draw(size[0]),
            }
        return tensors

    def tensors(self):
        return {f"{norm}.scale": 1 + self.draw(128) for norm in self.norms} | self.linears()

    def write_plain(self, name, dtype=torch.bfloat16):
        tensors = {key: tensor.to(dtype) for key, tensor in self.tensors().items()}
        self.save(tensors, f"diffusion_models/{name}")

    def write_quantised(self, name, form):
        """With a scale for each of the blocks' matrices, as comfy-kitchen reads them."""
        dtype, most = QUANTISED[form]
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

        def encode(key, tensor):
            if tensor.ndim == 1 or "_blocks." not in key:
                return (tensor.float() if tensor.ndim == 1 else tensor.half()).numpy(), None
            data = self.draw(len(tensor), tensor.shape[1] // values * size, pool=blocks)
            return data.numpy(), q8_0

        tensors = ((key, encode(key, tensor)) for key, tensor in self.tensors().items())
        write_gguf(self.path(f"diffusion_models/{name}.gguf"), "flux", tensors)

    def write_lora(self, name, endings=("qkv", "linear1"), rank=16):
        lora = {}
        for layer, (rows, columns) in self.layers.items():
            if layer.endswith(endings):
                lora[f"diffusion_model.{layer}.lora_up.weight"] = self.draw(rows, rank)
                lora[f"diffusion_model.{layer}.lora_down.weight"] = self.draw(rank, columns)
        self.save(lora, f"loras/{name}")


def write_model(folder, shape, name):
    files = Files(folder, *shape, seed=ord(name[0]))
    if name == "fp8":
        files.write_quantised(name, "float8_e4m3fn")
    elif name == "lora":
        files.write_lora(name)
    elif name.endswith(".gguf"):
        files.write_gguf(name.removesuffix(".gguf"))
    else:
        files.write_plain(name)


def _missing(folder, names):
    """Leaves only those, since all of them together would fill the RAM."""
    names = set(names)
    for path in list(folder.glob("models/*/*")):
        if (name := path.name.removesuffix(".safetensors")) in names:
            names.remove(name)
        else:
            path.unlink()
    return names


def write_models(folder, shape, names):
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(write_model, folder, shape), _missing(folder, {*names, "lora"})))


def _write_wan(files, name, dtype):
    width, pool = files.layers["time_embedding.2"][0], files._pool.to(dtype)
    shapes = {"patch_embedding.weight": (width, 16, 1, 2, 2), "patch_embedding.bias": (width,)}
    shapes |= {"time_projection.1.bias": (6 * width,), "head.modulation": (1, 2, width)}
    for block in (norm.removesuffix(".norm3") for norm in files.norms if norm.endswith(".norm3")):
        shapes |= {f"{block}.modulation": (1, 6, width), f"{block}.norm3.bias": (width,)}
    tensors = files.linears(pool) | {key: files.draw(*shape) for key, shape in shapes.items()}
    tensors |= {f"{norm}.weight": 1 + files.draw(width) for norm in files.norms}
    parts = [files.draw(width, width, pool=pool) for _ in range(6)]
    tensors["time_projection.1.weight"] = torch.cat(parts)
    files.save({key: each.to(dtype) for key, each in tensors.items()}, f"diffusion_models/{name}")


def write_wan(folder, width, blocks):
    if _missing(folder, ["wan"]):
        _write_wan(Files(folder, width, blocks, describe=wan_layers), "wan", torch.bfloat16)


def write_wan_pair(folder, width, blocks):
    """As Wan 2.2 is used: in fp8, each with a LoRA of rank 64 on all its blocks' layers."""

    def write(name):
        files = Files(folder, width, blocks, seed=ord(name[0]), describe=wan_layers)
        _write_wan(files, name, torch.float8_e4m3fn)
        files.write_lora(f"{name}_lora", (*(f".{each}" for each in "qkvo"), "ffn.0", "ffn.2"), 64)

    if _missing(folder, [*PAIR, *(f"{name}_lora" for name in PAIR)]):
        with ThreadPoolExecutor() as pool:
            list(pool.map(write, PAIR))
