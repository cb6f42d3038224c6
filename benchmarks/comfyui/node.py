"""A ComfyUI add-on: samples with fixed inputs, and reports the latent's hash and the times."""

import hashlib
import sys
import time
import timeit

import comfy.model_management
import comfy.sample
import comfy_aimdo.control
import torch
from comfy_aimdo import model_vbar


def hit_microseconds(index):
    vbar = model_vbar.ModelVBAR(1 << 30, index)
    span = vbar.alloc(3072 * 3072 * 2)
    signature = model_vbar.vbar_fault(span)
    model_vbar.vbar_unpin(span)

    def hit():
        assert model_vbar.vbar_signature_compare(model_vbar.vbar_fault(span), signature)
        model_vbar.vbar_unpin(span)

    # The best of many, because a busy host halves the speed of a core for tenths of a second.
    return min(timeit.repeat(hit, number=5000, repeat=200)) * 200


def draw(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def describe(model, latent, times):
    assert latent.isfinite().all()
    on_gpu = model.load_device.type == "cuda"
    return {
        "digest": hashlib.sha256(latent.cpu().numpy().tobytes()).hexdigest(),
        "times": times,
        "resident_bytes": model.loaded_size(),
        "model_bytes": model.model_size(),
        "dynamic": model.is_dynamic(),
        "ours": "aimdo_comfyui" in sys.modules and "aimdo_comfyui" in comfy_aimdo.control.__file__,
        "allocator": torch.cuda.get_allocator_backend() if on_gpu else None,
    }


class Measure:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls):
        numbers = dict.fromkeys(("turn", "side", "steps"), ("INT", {}))
        return {"required": {"model": ("MODEL",), **numbers}}

    def run(self, model, turn, side, steps):
        noise, text, pooled = draw((1, 16, side, side), (1, 4 * side, 4096), (1, 768))
        result = self.sample(model, noise, [[text, {"pooled_output": pooled}]], steps)
        return {"ui": {"result": [result]}}

    def sample(self, model, noise, prompt, steps):
        device, times = model.load_device, []

        def note_step(*_):
            if device.type == "cuda":
                torch.cuda.synchronize()
            times.append(time.time())

        latent = comfy.sample.sample(
            model,
            noise,
            steps,
            1.0,
            "euler",
            "simple",
            prompt,
            prompt,
            torch.zeros_like(noise),
            callback=note_step,
            disable_pbar=True,
            seed=0,
        )
        return describe(model, latent, times)


class VideoInputs:
    RETURN_TYPES, FUNCTION = ("CONDITIONING", "LATENT"), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": dict.fromkeys(("turn", "frames", "height", "width"), ("INT", {}))}

    def run(self, turn, frames, height, width):
        [text] = draw((1, 512, 4096))
        return [[text, {}]], {"samples": torch.zeros(1, 16, frames, height, width)}


class Describe:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "latent": ("LATENT",)}}

    def run(self, model, latent):
        return {"ui": {"result": [describe(model, latent["samples"], [time.time()])]}}


class MeasureVideo(Measure):
    """Also reports the room that it found, and the most that activations took."""

    @classmethod
    def INPUT_TYPES(cls):
        numbers = dict.fromkeys(("frames", "height", "width", "steps"), ("INT", {}))
        return {"required": {"model": ("MODEL",), **numbers}}

    def run(self, model, frames, height, width, steps):
        noise, text = draw((1, 16, frames, height, width), (1, 512, 4096))
        on_gpu = model.load_device.type == "cuda"
        free_bytes = torch.cuda.mem_get_info()[0] if on_gpu else 0
        result = self.sample(model, noise, [[text, {}]], steps)
        # What torch still holds now is weights.
        taken = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() if on_gpu else 0
        return {"ui": {"result": [result | {"free_bytes": free_bytes, "activation_bytes": taken}]}}


class MeasureHit:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def run(self):
        return {
            "ui": {"result": [hit_microseconds(comfy.model_management.get_torch_device().index)]}
        }


NODE_CLASS_MAPPINGS = {
    kind.__name__: kind for kind in (Measure, MeasureVideo, MeasureHit, VideoInputs, Describe)
}
