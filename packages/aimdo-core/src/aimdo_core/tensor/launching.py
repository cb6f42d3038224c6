"""Gives a compiler's kernel plain tensors in place of offloaded ones, for one launch.

Such kernels take pointers, below any dispatch, and the compiler has said which they write to.
"""

from collections.abc import Callable
from typing import Any

import torch

from aimdo_core.backend.native import Access
from aimdo_core.torch_compat.plain_tensors import bytes_of, tensor_like
from aimdo_core.weights.leasing import Leases, run_leased
from aimdo_core.weights.weight import Role

from .dispatch import before_write, note_whole_uses, note_work
from .offloaded import OffloadedTensor, plain_at, weights_viewed_by, wrap
from .slices import may_be_routed

# Generated kernels take it for granted that a parameter's memory begins at a multiple of this.
KERNEL_ALIGNMENT = 16


def launch(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For a product. It only reads the weights, and keeps nothing of them."""
    kinds = list(map(type, args))
    if kinds.count(OffloadedTensor) != 1 or OffloadedTensor in map(type, kwargs.values()):
        return _launch(kernel, args, kwargs, gathers=False)
    # The usual case, at a fraction of the host's time.
    place = kinds.index(OffloadedTensor)
    tensor = args[place]
    weight = tensor._weight
    if weight.model.segments.learning or weight.segment.is_embedding or weight.segment.slices:
        return _launch(kernel, args, kwargs, gathers=False)
    before, after = args[:place], args[place + 1 :]
    return run_leased([weight], lambda got: kernel(*before, _on(got, tensor), *after, **kwargs))


def launch_generated(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The same for one that the compiler wrote, which is taken to read only rows of a table."""
    if OffloadedTensor in map(type, (*args, *kwargs.values())):
        return _launch(kernel, args, kwargs, gathers=True)
    return kernel(*args, **kwargs)


def _launch(kernel: Callable[..., Any], args: Any, kwargs: dict[str, Any], gathers: bool) -> Any:
    given = (*args, *kwargs.values())
    weights = weights_viewed_by([each for each in given if type(each) is OffloadedTensor])
    # Dispatch knows which slices a product reads.
    if not weights or (not gathers and any(map(may_be_routed, weights))):
        return kernel(*args, **kwargs)
    if not gathers:
        note_whole_uses(weights)

    def call(leases: Leases) -> Any:
        def plain(value: Any) -> Any:
            return _on(leases, value) if type(value) is OffloadedTensor else value

        result = kernel(*map(plain, args), **{name: plain(each) for name, each in kwargs.items()})
        note_work(leases, given, result)
        return result

    return run_leased(weights, call, Access.ROWS)


def _on(leases: Leases, tensor: OffloadedTensor) -> torch.Tensor:
    weight = tensor._weight
    if not (lease := leases.get(weight)):
        return tensor_like(tensor, weight.temporary_copy())
    if (shared := weight.shared) and shared.address % KERNEL_ALIGNMENT:
        return tensor_like(tensor, bytes_of(shared.storage).clone().untyped_storage())
    return plain_at(tensor, lease.address)


def reinterpreted(tensor: OffloadedTensor, size: Any, stride: Any, skip: int) -> OffloadedTensor:
    """A view of that geometry, which begins `skip` elements after the tensor does."""
    geometry, view = tensor._view
    if geometry != (size, stride, skip):
        template = torch.empty_strided(size, stride, dtype=tensor.dtype, device="meta")
        view = wrap(tensor._weight, template, int(tensor.storage_offset()) + skip)
        if view._weight.role is Role.PARAMETER:  # other kinds have memory in some calls
            tensor._view = (size, stride, skip), view
    return view  # type: ignore[no-any-return]


def writable(tensor: OffloadedTensor) -> torch.Tensor:
    """A plain tensor that is the weight for as long as it lives."""
    before_write(tensor._weight)
    return tensor_like(tensor.detach(), tensor._weight.hand_over())
