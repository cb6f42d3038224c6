"""Triton kernels for quantised models. Importing this needs neither torch, Triton nor a GPU."""

from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING as _TYPE_CHECKING

from aimdo_core.base import errors as _errors
from aimdo_core.base import patching as _patching

if _TYPE_CHECKING:
    # ruff: noqa: F403, F405  # __all__ names them
    from ._ops.adaln import *
    from ._ops.gemm import *
    from ._ops.gguf import *
    from ._ops.rope import *
    from ._ops.rowwise import *
    from ._ops.tensorwise import *

__all__ = [
    "adaln",
    "apply_rope",
    "apply_rope1",
    "apply_rope1_",
    "apply_rope_",
    "apply_rope_split_half",
    "apply_rope_split_half1",
    "apply_rope_split_half1_",
    "apply_rope_split_half_",
    "convrot_w4a4_linear",
    "dequantize_convrot_w4a4_weight",
    "dequantize_gguf",
    "dequantize_int8_convrot_weight",
    "dequantize_int8_convrot_weight_dtype",
    "dequantize_int8_simple",
    "dequantize_int8_simple_dtype",
    "dequantize_per_tensor_fp8",
    "gemv_awq_w4a16",
    "install",
    "int8_linear",
    "quantize_and_rotate_rowwise",
    "quantize_convrot_w4a4_weight",
    "quantize_int8_convrot_weight",
    "quantize_int8_rowwise",
    "quantize_int8_tensorwise",
    "quantize_per_tensor_fp8",
    "rms_adaln",
    "rms_rope",
    "rms_rope1",
    "rms_rope1_",
    "rms_rope_",
    "rms_rope_split_half",
    "rms_rope_split_half1",
    "rms_rope_split_half1_",
    "rms_rope_split_half_",
    "scaled_mm_v2",
    "stochastic_rounding_fp8",
]


def install() -> bool:
    """Makes the kernels comfy-kitchen's back end "aimdo", and has GGUF layers use them.

    If they cannot run here, it logs why and returns False. It may be called again, as after
    ComfyUI-GGUF has been imported.
    """
    if not _find_spec("torch"):
        _errors.warn_once("its kernels are not in use, because torch is not installed")
        return False
    from . import _support
    from ._integrations import kitchen

    support = _support.support()
    if _find_spec("comfy_kitchen"):
        kitchen.register(support)
    if support.reason:
        _errors.warn_once(f"its kernels are not in use, because {support.reason}")
        return False
    from ._integrations import gguf_layers

    _patching.install(gguf_layers.patches())
    return True


if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if not (_find_spec("torch") and _find_spec("triton")):
            raise _errors.BackendError(f"{name} needs torch and Triton: install both")
        from ._integrations import fallbacks

        globals()[name] = function = fallbacks.function(name)
        return function
