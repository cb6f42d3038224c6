"""A fast path for `weight[ids]` on a routed stack, where dispatch takes longer than the work."""

from typing import Any

from aimdo_core.spilling import interception
from aimdo_core.tensor import slices
from aimdo_core.tensor.dispatch import this_thread as dispatching
from aimdo_core.tensor.offloaded import OffloadedTensor
from aimdo_core.torch_compat.compile_guards import never_compiled
from aimdo_core.weights.weight import PARAMETER

from .fast_paths import would_be_seen


@never_compiled
def _get_item(stack: OffloadedTensor, indices: Any) -> Any:
    if type(stack) is OffloadedTensor and stack._traced_handle is None:
        weight = stack._weight
        is_routed = weight.segment.cached and weight.role is PARAMETER and weight.model.calls
        if is_routed and not would_be_seen(indices, stack, None) and indices.dim():
            is_watched = dispatching.observer or interception.is_on()
            if not is_watched and (result := slices.take(stack, indices)) is not None:
                return result
    return super(OffloadedTensor, stack).__getitem__(indices)


OffloadedTensor.__getitem__ = _get_item  # type: ignore[method-assign, assignment]
