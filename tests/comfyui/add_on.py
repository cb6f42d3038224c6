"""A ComfyUI add-on for the tests. On the simulator, it has ComfyUI take the CPU for a GPU."""

import hashlib
import os
import time

import comfy.clip_model
import comfy.ldm.models.autoencoder
import comfy.model_management as management
import comfy.model_patcher
import comfy.ops
import comfy.sd
import comfy.sd1_clip
import folder_paths
import torch
from safetensors.torch import save_file

import aimdo
from aimdo_core.device.registry import open_devices
from aimdo_core.engine.model import models_on

# It is not equal to the device that tensors report, so moving one there copies it.
HOST = torch.device("cpu", 0)


def pretend():
    for name in ("unet", "text_encoder", "vae"):
        setattr(management, f"{name}_offload_device", lambda: HOST)
    management.is_device_cpu = lambda device: device == HOST
    management.should_use_bf16 = management.supports_fp8_compute = lambda *args, **kwargs: True
    dynamic = comfy.model_patcher.ModelPatcherDynamic
    for function in (dynamic._vbar_get, dynamic.partially_unload, management.load_models_gpu):
        code = function.__code__
        constants = tuple("meta" if each == "cpu" else each for each in code.co_consts)
        function.__code__ = code.replace(co_consts=constants)
    stock_cast = comfy.ops.cast_bias_weight

    def cast_bias_weight(layer, *args, **kwargs):
        """ComfyUI faults a layer in only if its weight is on another device."""
        faulting = {"device": torch.device("cpu", 1)} if hasattr(layer, "_v") else {}
        return stock_cast(layer, *args, **kwargs | faulting)

    comfy.ops.cast_bias_weight = cast_bias_weight


if management.cpu_mode():
    pretend()
if os.getenv("AIMDO_VRAM_LIMIT"):  # or its older patcher would find room for every model
    management.vram_state = management.VRAMState.NO_VRAM


def filled(module, prefix=""):
    generator = torch.Generator().manual_seed(1)
    tensors = {}
    for name, tensor in module.state_dict().items():
        values = torch.randn(tensor.shape, generator=generator) * 0.02
        tensors[prefix + name] = values + ("norm" in name and name.endswith("weight"))
    return tensors


def save(tensors, kind, name):
    folder = folder_paths.get_folder_paths(kind)[0]
    os.makedirs(folder, exist_ok=True)  # noqa: PTH103
    save_file(tensors, f"{folder}/{name}.safetensors")


class Node:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE, inputs = (), "run", True, ()

    @classmethod
    def INPUT_TYPES(cls):
        optional = {name: (kind, {}) for name, kind in cls.inputs}
        return {"required": {"turn": ("INT", {})}, "optional": optional}


class WriteModels(Node):
    """Those whose layers only ComfyUI's own classes can name."""

    def run(self, turn):
        comfy.memory_management.aimdo_enabled = False  # so that layers have weights
        clip = comfy.sd1_clip.SDClipModel(device="meta").transformer
        save({k: v.half() for k, v in filled(clip).items()}, "text_encoders", "clip")
        config = {"double_z": True, "z_channels": 16, "resolution": 256, "in_channels": 3}
        config |= {"out_ch": 3, "ch": 128, "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2}
        config |= {"attn_resolutions": [], "dropout": 0.0}
        parts = comfy.ldm.modules.diffusionmodules.model
        vae = filled(parts.Encoder(**config), "encoder.") | filled(
            parts.Decoder(**config), "decoder."
        )
        save(vae, "vae", "vae")
        comfy.memory_management.aimdo_enabled = True
        return {"ui": {"result": [True]}}


def needs_ram(source):
    """A result that RAM keeps only while there is room does not count."""
    return source.original.takes_ram


def is_our_copy(source):
    stored = getattr(source.original, "stored", source.original)
    return stored.takes_ram and getattr(stored, "private", True)


class Load(Node):
    """Reports what that uploads."""

    inputs = (("model", "MODEL"),)

    def run(self, turn, model):
        before = aimdo.stats().uploaded_bytes
        management.load_models_gpu([model])
        return {"ui": {"result": [aimdo.stats().uploaded_bytes - before]}}


class Digest(Node):
    inputs = (("latent", "LATENT"), ("image", "IMAGE"))

    def run(self, turn, latent=None, image=None):
        tensors = [each for each in (latent and latent["samples"], image) if each is not None]
        assert all(each.isfinite().all() for each in tensors)
        values = b"".join(each.float().cpu().numpy().tobytes() for each in tensors)
        [device] = open_devices()
        models = {}
        for model in sorted(models_on(device), key=lambda model: model.activity.active_at):
            segments = model.segments.in_order()
            models[model.title] = {
                "bytes": sum(each.size for each in segments),
                "stored": sum(each.stored_bytes for each in segments),
                "in_ram": sum(each.size for each in segments if needs_ram(each.source)),
                "copied": sum(each.size for each in segments if is_our_copy(each.source)),
                "resident": sum(each.size for each in model.dense.resident_segments()),
                "uploaded": model.figures()["uploaded_bytes"],
            }
        result = {
            "digest": hashlib.sha256(values).hexdigest(),
            "models": models,
            "patchings": Counted.patchings,
            "vram": aimdo.stats().vram_bytes,
            "page_locked": aimdo.stats().pinned_host_bytes,
            "leases": device.transfers().lease_count,
        }
        return {"ui": {"result": [result]}}


class Counted:
    patchings = 0
    stock = comfy.lora.calculate_weight

    def calculate_weight(*args, **kwargs):
        Counted.patchings += 1
        return Counted.stock(*args, **kwargs)


comfy.lora.calculate_weight = Counted.calculate_weight


class Clone(Node):
    """With a new turn, so that ComfyUI's cache does not answer for the sampler."""

    RETURN_TYPES, OUTPUT_NODE, inputs = ("MODEL",), False, (("model", "MODEL"),)

    def run(self, turn, model):
        return (model.clone(),)


class Static(Clone):
    """As the compile node does, before it compiles."""

    def run(self, turn, model):
        return (model.clone(disable_dynamic=True),)


class Foreign(Clone):
    def run(self, turn, model):
        model = model.clone()
        model.__class__ = type("OddPatcher", (type(model),), {})
        return (model,)


class NameBlocks(Clone):
    """As newer diffusion models do."""

    def run(self, turn, model):
        blocks = list(model.model.diffusion_model.double_blocks)
        model.model.get_dynamic_vram__units = lambda: (blocks, [])
        return (model.clone(),)


class Stall(Clone):
    """Waits in the middle of a step, until the job is interrupted."""

    def run(self, turn, model):
        def stall(arguments, extra):
            print("stalled", flush=True)
            while not management.processing_interrupted():
                time.sleep(0.01)
            return extra["original_block"](arguments)

        model = model.clone()
        model.set_model_patch_replace(stall, "dit", "single_block", 0)
        return (model,)


NODE_CLASS_MAPPINGS = {
    kind.__name__: kind
    for kind in (WriteModels, Load, Digest, Clone, Static, Foreign, NameBlocks, Stall)
}
