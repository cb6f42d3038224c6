"""Small models for the ComfyUI that COMFYUI_TREE names, and workflows that use them."""

import itertools
import os
import shutil
from pathlib import Path

import comfy_kitchen
import torch

from benchmarks.comfyui.files import Files
from benchmarks.comfyui.server import Server, add_nodes, loader

MIB = 1 << 20
WIDTH, TEXT_WIDTH, LIMIT = 384, 768, 32 * MIB
ON_SIMULATOR = os.environ["AIMDO_BACKEND"] == "sim"
STEPS = 4
turns = itertools.count()


def write_controlnet(folder):
    files = Files(folder, WIDTH, 1, 0, TEXT_WIDTH)
    tensors = {key: value for key, value in files.tensors().items() if "final" not in key}
    layers = {"controlnet_blocks.0": (WIDTH, WIDTH), "pos_embed_input": (WIDTH, 64)}
    layers |= {f"input_hint_block.{2 * at}": (16, 16 if at else 3, 3, 3) for at in range(8)}
    for name, shape in layers.items():
        tensors |= {f"{name}.weight": files.draw(*shape), f"{name}.bias": files.draw(shape[0])}
    files.save(tensors, "controlnet/control")


def write_adapters(files):
    """One of each kind, on the first blocks' layers."""
    rows, columns = files.layers["double_blocks.0.img_attn.qkv"]
    lora = {"lora_up.weight": (rows, 32), "lora_down.weight": (32, columns)}
    kinds = [
        lora | {"alpha": (), "diff_b": (rows,)},
        lora | {"dora_scale": (rows, 1)},
        {f"hada_w{at}_{side}": shape for at in "12" for side, shape in zip("ab", lora.values())},  # noqa: B905
        {"lokr_w1": (4, 4), "lokr_w2": (rows // 4, columns // 4)},
        {"oft_blocks": (rows // 32, 32, 32)},
        {"diff": (rows, columns)},
    ]
    layers = [layer for layer in files.layers if layer.endswith("qkv")]
    tensors = {
        f"diffusion_model.{layer}.{name}": files.draw(*shape)
        for layer, kind in zip(layers, kinds, strict=True)
        for name, shape in kind.items()
    }
    files.save(tensors, "loras/kinds")


def write_nvfp4(folder):
    """Wider than the others, so that its blocks' scales are weights themselves."""
    files = Files(folder, 640, 1, 4, TEXT_WIDTH)
    tensors, mark = files.tensors(), torch.tensor(list(b'{"format": "nvfp4"}'), dtype=torch.uint8)
    for layer in (layer for layer in files.layers if "_blocks." in layer):
        weight = tensors[f"{layer}.weight"]
        scale = weight.abs().max().float() / (448 * 6)
        codes, scales = comfy_kitchen.quantize_nvfp4(weight.clone(), scale)
        parts = {"weight": codes, "weight_scale": scales, "weight_scale_2": scale}
        parts["comfy_quant"] = mark.clone()
        tensors |= {f"{layer}.{name}": part for name, part in parts.items()}
    files.save(tensors, "diffusion_models/nvfp4")
    files.write_lora("wide")


def write_models(folder):
    add_nodes(folder, os.environ["COMFYUI_GGUF_TREE"])
    shutil.copy(Path(__file__).with_name("add_on.py"), folder / "custom_nodes")
    files = Files(folder, WIDTH, 3, 3, TEXT_WIDTH)
    files.write_plain("a")
    files.write_plain("b")
    files.write_plain("fp8", torch.float8_e4m3fn)
    files.write_plain("fp32", torch.float32)
    files.write_quantised("scaled", "float8_e4m3fn")
    files.write_quantised("int8", "int8_tensorwise")
    files.write_gguf("q8")
    files.write_lora("one")
    files.write_lora("two", ("qkv", "mlp.0", "txt_in"))
    layer = "lora_te_text_model_encoder_layers_0_mlp_fc1.lora_"
    lora = {f"{layer}up.weight": files.draw(3072, 4), f"{layer}down.weight": files.draw(4, 768)}
    files.save(lora, "loras/text")
    write_adapters(files)
    write_nvfp4(folder)
    write_controlnet(folder)


def start(folder, launcher, *arguments, limit=LIMIT):
    arguments = ["--bf16-unet", "--bf16-vae", "--fp16-text-enc", *arguments]
    arguments += ["--cpu", "--enable-dynamic-vram"] if ON_SIMULATOR else []
    variables = {"AIMDO_SIM_VRAM": "8GiB"} | ({"AIMDO_VRAM_LIMIT": str(limit)} if limit else {})
    return Server(os.environ["COMFYUI_TREE"], folder, *arguments, launcher=launcher, **variables)


def look(server):
    return server.run(out=("Digest", {"turn": next(turns)}))


def free_memory(server, **what):
    """ComfyUI acts on that at the latest when its next job has ended."""
    server.ask("free", what or {"unload_models": True, "free_memory": True})
    look(server)
    return look(server)


class Workflow:
    """Text to image. Each method adds to it, as a user would."""

    def __init__(self, model, dtype="default", text="a cat"):
        self.nodes = {
            "loader": loader(model, dtype),
            "clip": ("CLIPLoader", {"clip_name": "clip.safetensors", "type": "stable_diffusion"}),
            "empty": ("EmptySD3LatentImage", {"width": 64, "height": 64, "batch_size": 1}),
        }
        self.model, self.clip, self.prompt = ["loader", 0], ["clip", 0], ["text", 0]
        self.text, self.outputs, self.steps = text, {"latent": ["sampler", 0]}, STEPS
        self.earlier = []

    def add(self, kind, **inputs):
        name = f"{kind}{len(self.nodes)}"
        self.nodes[name] = (kind, inputs)
        return [name, 0]

    def through(self, kind, **inputs):
        self.model = self.add(kind, model=self.model, **inputs)
        return self

    def lora(self, name, strength=1.0):
        name = f"{name}.safetensors"
        return self.through("LoraLoaderModelOnly", lora_name=name, strength_model=strength)

    def text_lora(self):
        strengths = {"strength_model": 0.0, "strength_clip": 1.0}
        self.through("LoraLoader", clip=self.clip, lora_name="text.safetensors", **strengths)
        self.clip = [self.model[0], 1]
        return self

    def hook(self, name):
        strengths = {"strength_model": 1.0, "strength_clip": 0.0}
        hooks = self.add("CreateHookLora", lora_name=f"{name}.safetensors", **strengths)
        inputs = {"cond_NEW": self.prompt, "strength": 1.0, "set_cond_area": "default"}
        self.prompt = self.add("ConditioningSetProperties", hooks=hooks, **inputs)
        return self

    def merge(self, name):
        kind, inputs = loader(name)
        other = self.add(kind, **inputs)
        self.model = self.add("ModelMergeSimple", model1=self.model, model2=other, ratio=0.5)
        return self

    def then(self, name, lora):
        """Another model takes its latent."""
        kind, inputs = loader(name)
        self.earlier.append(self.model)
        self.model = self.add(kind, **inputs)
        return self.lora(lora)

    def controlnet(self):
        net = self.add("ControlNetLoader", control_net_name="control.safetensors")
        image = self.add("EmptyImage", width=64, height=64, batch_size=1, color=0x336699)
        inputs = {"conditioning": self.prompt, "control_net": net, "image": image}
        self.prompt = self.add("ControlNetApply", strength=1.0, **inputs)
        return self

    def decode(self):
        vae = self.add("VAELoader", vae_name="vae.safetensors")
        self.outputs["image"] = self.add("VAEDecode", samples=["sampler", 0], vae=vae)
        return self

    def graph(self):
        turn = next(turns)
        sampler = {"model": ["fresh", 0], "positive": self.prompt, "negative": self.prompt}
        sampler |= {"seed": 0, "steps": self.steps, "cfg": 1.0, "denoise": 1.0}
        sampler |= {"sampler_name": "euler", "scheduler": "simple", "latent_image": ["empty", 0]}
        earlier = {}
        for at, model in enumerate(self.earlier):
            earlier[f"fresh{at}"] = ("Clone", {"model": model, "turn": turn})
            earlier[f"sampler{at}"] = ("KSampler", sampler | {"model": [f"fresh{at}", 0]})
            sampler |= {"latent_image": [f"sampler{at}", 0], "denoise": 0.5}
        return (
            self.nodes
            | earlier
            | {
                "text": ("CLIPTextEncode", {"clip": self.clip, "text": self.text}),
                "fresh": ("Clone", {"model": self.model, "turn": turn}),
                "sampler": ("KSampler", sampler),
                "out": ("Digest", {"turn": turn, **self.outputs}),
            }
        )
