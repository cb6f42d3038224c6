"""All that aimdo knows of the insides of ComfyUI and of its GGUF add-on. It imports neither."""

from __future__ import annotations

import inspect
import pkgutil
import re
import sys
import weakref
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from aimdo_core.base.patching import Patch

from ._comfy_patches import Use, WholePatch

# What we patch.
LOAD_DYNAMIC = "comfy.model_patcher:ModelPatcherDynamic.load"
RESOLVE = "comfy.ops:resolve_cast_module_with_vbar"
LOAD = "comfy.model_management:LoadedModel.model_load"
UNLOAD = "comfy.model_management:LoadedModel.model_unload"
LOAD_WHOLE = "comfy.model_patcher:ModelPatcher.partially_load"
UNLOAD_PART = "comfy.model_patcher:ModelPatcher.partially_unload"
UNPATCH = "comfy.model_patcher:ModelPatcher.unpatch_model"
MOVE_WEIGHT = "comfy.model_patcher:ModelPatcher.patch_weight_to_device"
RUN_STEP = "comfy.model_base:BaseModel.apply_model"
SERVER = "server"
ADD_ROUTES = f"{SERVER}:PromptServer.add_routes"  # which runs once the add-ons are loaded

# What each function's source must still say, for what we rely on to hold.
_MARKS = {
    LOAD_DYNAMIC: ("_vbar_get(", "_v_signature = None", "_lowvram_function", "._model_dtype"),
    RESOLVE: (
        "(s, dtype, device, bias_dtype, compute_dtype, want_requant, return_weights=True)",
        *("weight = s._v_weight", "bias = s._v_bias", "s._v_weight = weight", "orig.copy_("),
        *('prefetch["xfer_dest"]', 'prefetch["cast_geometry"]', 'prefetch["needs_cast"]'),
    ),
    LOAD: ("self.model.",),
    UNLOAD: ("(self, memory_to_free=None", "return False"),
    MOVE_WEIGHT: ("key, device_to=None", "key not in self.backup", "self.patches[key]"),
    LOAD_WHOLE: ("device_to, extra_memory=", "current_weight_patches_uuid", "full_load = True"),
    UNLOAD_PART: ("device_to, memory_to_free=",),
    UNPATCH: ("device_to=None, unpatch_weights=True", "unpatch_hooks()", "self.backup"),
    RUN_STEP: ("(self, x,",),
    "comfy.model_patcher:ModelPatcher.load": ("patch_weight_to_device(key, device_to=",),
    "comfy.ops:cast_modules_with_vbar": ("vbar_fault(s._v)", "_v_signature", "to_tensor(s._v,"),
    "comfy.model_patcher:LowVramPatch": ("(self, key, patches", "self.patches[self.key]"),
    "comfy.memory_management:interpret_gathered_like": ("(tensors, gathered)",),
    "comfy.memory_management:vram_aligned_size": ("(tensor)",),
    "comfy.ops:uncast_bias_weight": ("vbar_unpin(s._v)",),
}
# All that a layer may have been given for its VBAR.
_LAYER_STATE = {"_v", "_v_signature", "_v_weight", "_v_bias"}
# The span of a block that a model has named, by which a CUDA graph would fault it in.
_BLOCK = "_v_block"
# Layers with these are read in ways of their own: in a CUDA graph, in groups, or repacked.
_SPECIAL_LAYERS = (_BLOCK, "_combined_linear", "comfy_gemv_optimized")
# The `forward` of the GGUF add-on's linear layers.
LINEAR_FORWARD = "comfy.ops:disable_weight_init.Linear.forward"
PARAMETERS = ("weight", "bias")
# As the room for a model, it has ComfyUI load all of it.
ALL_THE_ROOM = 1e32
# It unloads a model by asking for more than this, which no card has.
MOST_TO_FREE = 1 << 59


def is_running() -> bool:
    return "comfy.model_patcher" in sys.modules


def _argument(name: str) -> Any:
    return getattr(getattr(sys.modules.get("comfy.cli_args"), "args", None), name, None)


def reserved_vram() -> int | None:
    """`--reserve-vram`, in bytes."""
    gib = _argument("reserve_vram")
    return None if gib is None else int(gib * 2**30)


def forbids_page_locking() -> bool:
    return bool(_argument("disable_pinned_memory"))


def unfamiliar_part() -> str | None:
    """The first thing that is not as we know it, if any."""
    for name, marks in _MARKS.items():
        try:
            source = inspect.getsource(pkgutil.resolve_name(name))
        except (ImportError, AttributeError, OSError, TypeError):
            return name
        state = set(re.findall(r"\bs\.(_v(?:_\w+)?)\b", source))
        if state - _LAYER_STATE or not all(mark in source for mark in marks):
            return name
    return None


def is_gguf_layer(layer: Any) -> bool:
    return hasattr(layer, "is_ggml_quantized") and bool(layer.is_ggml_quantized())


def is_gguf_quantised(tensor: Any) -> bool:
    """The add-on attaches patches to these, and applies them each time it has dequantised one."""
    kind = getattr(tensor, "tensor_type", None)
    return kind is not None and kind.name not in ("F16", "F32")


def add_on_behind(files: Iterable[str]) -> str | None:
    """Given the files of a stack from its top, unless ComfyUI's own loaders come first."""
    folders = sys.modules["folder_paths"].get_folder_paths("custom_nodes")
    loaders = {sys.modules[f"comfy.model_{name}"].__file__ for name in ("patcher", "management")}
    for file in takewhile(lambda file: file not in loaders, files):
        for folder in filter(Path(file).is_relative_to, folders):
            return Path(file).relative_to(folder).parts[0]
    return None


class Patcher:
    """A ModelPatcher: a model, and the patches that one of its users wants."""

    def __init__(self, patcher: Any) -> None:
        self._patcher, self.model, self.device = patcher, patcher.model, patcher.load_device
        self.patched_keys: Collection[str] = patcher.patches.keys()
        self.is_gguf = type(patcher).__name__ == "GGUFModelPatcher"

    @property
    def foreign_class(self) -> str | None:
        kind = type(self._patcher)
        return None if self.is_gguf or kind.__module__ == "comfy.model_patcher" else kind.__name__

    # ---- A dynamic one, which leaves the parameters on the host ----

    @property
    def vbar(self) -> Any:
        return self._patcher._vbar_get()

    @cached_property
    def _modules(self) -> dict[str, Any]:
        return dict(self.model.named_modules())

    def layers(self) -> dict[str, Layer]:
        """Those that ComfyUI would fault in."""
        named = self._modules.items()
        return {name: Layer(module) for name, module in named if "_v" in vars(module)}

    @property
    def is_writable(self) -> bool:
        """Its weights are a cache, which is written in place on the device."""
        kinds = set(map(type, self._modules.values()))
        is_marked = getattr(self.model, "comfy_writable", False)
        return is_marked or any(hasattr(kind, "writeback") for kind in kinds)

    def forget_diffusion_blocks(self) -> None:
        """A diffusion model names them only to order its VBAR, and needs no graph."""
        for module in self._modules.values() if hasattr(self.model, "diffusion_model") else ():
            vars(module).pop(_BLOCK, None)

    def special_layer(self) -> str | None:
        for name, module in self._modules.items():
            if any(vars(module).get(mark) for mark in _SPECIAL_LAYERS):
                return str(name)
        return None

    # ---- Any other, which moves them ----

    @property
    def moves_weights(self) -> bool:
        return bool(self._patcher.load_device != self._patcher.offload_device)

    @property
    def patches_in_place(self) -> bool:
        return bool(self._patcher.weight_inplace_update)

    @property
    def has_foreign_patching(self) -> bool:
        move = getattr(self._patcher.patch_weight_to_device, "__func__", None)
        return not (self.is_gguf or getattr(move, "__module__", None) == "comfy.model_patcher")

    def patch_for(self, layer: Any, key: str) -> tuple[WholePatch, Any]:
        """How it patches that key, and with what."""
        return WholePatch(self._patcher, layer, key), self._patcher.patches[key]

    def would_start_afresh(self, force_patch_weights: bool) -> bool:
        """Whether LOAD_WHOLE would begin with no parameter on the device."""
        is_current = self.model.current_weight_patches_uuid == self._patcher.patches_uuid
        return force_patch_weights or not (is_current and self.model.model_loaded_weight_memory)

    def fits_in(self, more_bytes: float) -> bool:
        return bool(self._patcher.loaded_size() + more_bytes > self._patcher.model_size())

    def moving_weights_by(self, move: Callable[..., Any]) -> Patch:
        """Under it, a load gives `move` the stock method, and each parameter's key in turn."""
        return Patch(MOVE_WEIGHT, move, owner=self._patcher)

    def undo_hooks(self) -> None:
        self._patcher.unpatch_hooks()


class Layer:
    """A layer of a dynamic patcher's model, held weakly.

    ComfyUI faults its allocation in before each use, and unpins it afterwards. If the signature is
    the one that the layer has, it computes with the layer's device tensors. If not, it first fills
    the allocation, casts and patches that in place, and makes those tensors anew: which never
    happens on the engine.
    """

    def __init__(self, module: Any) -> None:
        self.module = weakref.ref(module)

    @property
    def _state(self) -> dict[str, Any]:
        return vars(self.module() or _Gone())

    @property
    def allocation(self) -> tuple[Any, int, int] | None:
        return self._state.get("_v")

    @allocation.setter
    def allocation(self, allocation: tuple[Any, int, int]) -> None:
        self._state["_v"] = allocation

    def host_tensor(self, name: str) -> Any:
        return getattr(self.module(), name, None)

    def dtype_on_device(self, name: str) -> Any:
        tensor = self.host_tensor(name)
        return getattr(tensor, "_model_dtype", tensor.dtype)

    def is_patched(self, name: str) -> bool:
        return self._state.get(f"{name}_lowvram_function") is not None

    def patches(self, name: str) -> Any:
        """None if they are in a form of an add-on's."""
        function = self._state[f"{name}_lowvram_function"]
        is_known = type(function).__module__ == "comfy.model_patcher"
        return function.patches[function.key] if is_known else None

    def apply_functions(self, name: str, tensor: Any) -> Any:
        for function in self._state.get(f"{name}_function", ()):
            tensor = function(tensor)
        return tensor

    @property
    def has_functions(self) -> bool:
        """They get its tensors at each use, and may write to them."""
        return any(self._state.get(f"{name}_function") for name in PARAMETERS)

    @property
    def has_signature(self) -> bool:
        """A load takes it away if the model's patches have changed."""
        return self._state.get("_v_signature") is not None

    def show(self, signature: object, weight: Any, bias: Any) -> None:
        self._state.update(_v_signature=signature, _v_weight=weight, _v_bias=bias)

    def forget(self) -> None:
        """Also a use that an error cut short, which would spare it all later faults."""
        self.show(None, None, None)
        self._state.pop("_prefetch", None)


class DynamicPatch:
    """ComfyUI patches a resident weight in the dtypes of its first use, which gets the result as
    it is. Later uses get it rounded to the weight's own dtype. The layer changes, so `resolve`
    is given a stand-in."""

    def __init__(self, layer: Any, name: str) -> None:
        function = getattr(layer, f"{name}_lowvram_function")
        self._kind, self._key, self._seed_key = type(function), function.key, layer.seed_key
        # They change what the patches are applied to, and are the caller's to apply.
        self._functions = [lambda weight: weight] if getattr(layer, f"{name}_function") else []

    def apply(
        self, resolve: Callable[..., Any], use: Use, patches: Any, weight: Any, memory: Any
    ) -> tuple[Any, Any]:
        """To `weight`, which lies in `memory`. Returns it for its first use, and for the others."""
        state = {"resident": False, "signature": True, "needs_cast": False}
        layer = SimpleNamespace(
            _prefetch=state | {"xfer_dest": memory, "cast_geometry": [weight, None]},
            weight_lowvram_function=self._kind(self._key, {self._key: patches}),
            weight_function=self._functions,
            seed_key=self._seed_key,
        )
        return resolve(layer, *use)[0], layer._v_weight


class _Gone:
    pass
