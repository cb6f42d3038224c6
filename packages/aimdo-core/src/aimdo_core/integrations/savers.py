"""How libraries save tensors: safetensors, torch, and those that shard or untie a state dict.

They ask each tensor for its storage and its address. We would have to take that for a write, and
so load the weight and upload it again. Where a patch finds no target, that is all that is lost.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from aimdo_core.base.patching import Patch
from aimdo_core.tensor.saving import on_host, placeholder_for, with_deferred_copies
from aimdo_core.torch_compat.internals import WRITE_ARCHIVE
from aimdo_core.weights.saving import check_views, with_views

SAFETENSORS, HUB = "safetensors.torch", "huggingface_hub.serialization._torch"
TRANSFORMERS = "transformers.modeling_utils"
# Each takes a tensor or a state dict, and returns only names and numbers.
_FINDING_TIES = {
    SAFETENSORS: ("_find_shared_tensors", "_is_complete"),
    HUB: ("_find_shared_tensors", "_is_complete", "_get_unique_id", "get_torch_storage_size"),
    TRANSFORMERS: ("_find_disjoint", "_find_identical"),
    "transformers.pytorch_utils": ("storage_ptr", "storage_size"),
    "peft.utils.other": ("storage_ptr", "storage_size"),
    "accelerate.utils.other": ("id_tensor_storage",),
}


def _placeholders(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: placeholder_for(tensor) for name, tensor in value.items()}
    return placeholder_for(value)


def _find_ties(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return stock(*map(_placeholders, args), **kwargs)


def _to_bytes(stock: Callable[..., Any], tensor: Any, /, *args: Any) -> Any:
    return stock(on_host(tensor), *args)


def _to_array(stock: Callable[..., Any], tensor: Any, /, *args: Any) -> Any:
    return stock(with_views(partial(on_host, tensor)), *args)


def _write(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = with_views(partial(stock, *args, **kwargs))
    check_views()
    return result


def _rearrange(stock: Callable[..., Any], model: Any, state_dict: Any, **kwargs: Any) -> Any:
    """Into the checkpoint's layout. That copies every stack of experts before any is written."""
    return stock(model, with_deferred_copies(state_dict), **kwargs)


PATCHES = (
    *(Patch(f"{at}:{name}", _find_ties) for at, names in _FINDING_TIES.items() for name in names),
    Patch(f"{SAFETENSORS}:_tobytes", _to_bytes),  # before 0.8
    Patch(f"{SAFETENSORS}:_to_ndarray", _to_array),
    Patch(f"{SAFETENSORS}:serialize", _write),
    Patch(f"{SAFETENSORS}:serialize_file", _write),
    Patch(f"torch.serialization:{WRITE_ARCHIVE}", _write),
    Patch(f"{TRANSFORMERS}:revert_weight_conversion", _rearrange),
)
