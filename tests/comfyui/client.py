"""As much of ComfyUI's two patchers and its layers as the engine meets, with no ComfyUI."""

from contextlib import contextmanager

import torch
from comfy_aimdo import model_vbar
from comfy_aimdo.torch import aimdo_to_tensor
from torch import nn

from aimdo_comfyui._engine import hooks

WIDTH = 512
LAYER_BYTES = WIDTH * WIDTH * 4


class LowVramPatch:
    """Each of a key's patches is a function of the weight, and its other arguments."""

    __module__ = "comfy.model_patcher"

    def __init__(self, key, patches):
        self.key, self.patches = key, patches

    def __call__(self, weight):
        return patched(weight, self.patches[self.key])


def patched(weight, patch):
    function, *arguments = patch if isinstance(patch, list) else [patch]
    return function(weight, *arguments)


def rounded(weight, dtype, seed):
    generator = torch.Generator(weight.device).manual_seed(seed)
    noise = torch.rand(weight.shape, generator=generator, device=weight.device)
    return (weight if dtype == weight.dtype else weight + noise / 1024).to(dtype)


def resolve(layer, dtype, device, bias_dtype, compute_dtype, want_requant, return_weights=True):
    """It patches only the weight."""
    state = layer._prefetch
    if state["resident"]:
        weight, bias = layer._v_weight, layer._v_bias
    else:
        like, bias = state["cast_geometry"]
        weight = layer._v_weight = state["xfer_dest"][: like.nbytes].view(like.dtype).view_as(like)
        layer._v_bias, layer._v_signature = bias, state["signature"]
    if weight is not None:
        weight = weight.to(dtype)
        if not state["resident"] and layer.weight_lowvram_function:
            weight = layer.weight_lowvram_function(weight)
            layer._v_weight.copy_(rounded(weight, like.dtype, len(layer.seed_key)))
        for function in layer.weight_function:
            weight = function(weight)
    state["resident"] = True
    return weight, bias


class Layer(nn.Linear):
    weight_lowvram_function = None
    weight_function = ()

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.requires_grad_(False)

    def fault(self):
        signature = model_vbar.vbar_fault(self._v)
        assert signature, "this client cannot stream a layer itself"
        is_resident = model_vbar.vbar_signature_compare(signature, self._v_signature)
        self._prefetch = {"signature": signature, "resident": is_resident}
        if not is_resident:
            memory, dtype = aimdo_to_tensor(self._v, self.card), self.weight._model_dtype
            weight = memory.view(dtype)[: WIDTH * WIDTH].view(WIDTH, WIDTH).copy_(self.weight)
            bias = memory.view(torch.float32)[-WIDTH:].copy_(self.bias)
            self._prefetch |= {"xfer_dest": memory, "cast_geometry": [weight, bias]}

    def resolve(self):
        return hooks._resolve(resolve, self, torch.float32, self.card, torch.float32, None, False)

    def unpin(self):
        model_vbar.vbar_unpin(self._v)

    def cast(self):
        self.fault()
        tensors = self.resolve()
        del self._prefetch
        return tensors

    @contextmanager
    def tensors(self):
        tensors = self.cast()
        try:
            yield tensors
        finally:
            self.unpin()


def apply(x, tensors):
    return nn.functional.linear(x, *tensors).tanh()


def promptly(model, x):
    for layer in model:
        with layer.tensors() as tensors:
            x = apply(x, tensors)
    return x


def never_unpinning(model, x):
    for layer in model:
        x = apply(x, layer.cast())
    return x


def in_blocks(model, x, size=6):
    for block in (model[at : at + size] for at in range(0, len(model), size)):
        for layer in block:
            layer.fault()
        for layer in block:
            x = apply(x, layer.resolve())
        for layer in block:
            layer.unpin()
            del layer._prefetch
    return x


def all_at_once(model, x):
    for tensors in [layer.cast() for layer in model]:
        x = apply(x, tensors)
    for layer in model:
        layer.unpin()
    return x


class Patcher:
    """`patches` has one for each key."""

    __module__ = "comfy.model_patcher"
    weight_inplace_update = False

    def __init__(self, model, device, patches=()):
        self.model, self.load_device, self.offload_device = model, device, torch.device("meta")
        self.patches, self.patches_uuid = dict(patches), object()
        vars(model).setdefault("current_weight_patches_uuid", None)
        vars(model).setdefault("model_loaded_weight_memory", 0)

    def step(self, function, x):
        return hooks._run_step(False, function, self.model, x)


class DynamicPatcher(Patcher):
    __module__ = Patcher.__module__

    def _vbar_get(self):
        if not hasattr(self.model, "vbar"):
            self.model.vbar = model_vbar.ModelVBAR(1 << 30, self.load_device.index)
        return self.model.vbar

    def _load(self):
        is_dirty = self.model.current_weight_patches_uuid is not self.patches_uuid
        self._vbar_get().prioritize()
        for name, layer in self.model.named_children():
            layer.card, layer.seed_key, weight = self.load_device, name, layer.weight
            function = LowVramPatch(name, self.patches) if name in self.patches else None
            layer.weight_lowvram_function = function
            weight._model_dtype = getattr(layer, "dtype", weight.dtype)
            if not hasattr(layer, "_v"):
                layer._v = self._vbar_get().alloc(LAYER_BYTES + 4 * WIDTH)
            if is_dirty:
                layer._v_signature = None
        self.model.current_weight_patches_uuid = self.patches_uuid

    def load(self):
        hooks._load_dynamic(DynamicPatcher._load, self)
        return self


class MovingPatcher(Patcher):
    __module__ = Patcher.__module__

    def loaded_size(self):
        return self.model.model_loaded_weight_memory

    def model_size(self):
        return len(self.model) * LAYER_BYTES

    def unpatch_hooks(self):
        pass

    def patch_weight_to_device(self, key, device_to=None):
        if patch := self.patches.get(key):
            layer = getattr(self.model, key.partition(".")[0])
            weight = patched(layer.weight.to(device_to, copy=True), patch)
            layer.weight = nn.Parameter(weight, False)

    patch_weight_to_device.__module__ = __module__

    def _load(self, device_to, room, force_patch_weights):
        self.room = room
        for key, _ in list(self.model.named_parameters()):
            self.patch_weight_to_device(key, device_to=device_to)
        self.model.to(device_to)
        self.model.current_weight_patches_uuid = self.patches_uuid
        self.model.model_loaded_weight_memory = self.model_size()

    def load(self, room):
        hooks._load_whole(MovingPatcher._load, self, self.load_device, room)
        return self

    def unload(self):
        hooks._unpatch(lambda *arguments: None, self)
