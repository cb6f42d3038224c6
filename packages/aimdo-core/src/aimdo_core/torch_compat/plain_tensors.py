"""Plain tensors over given memory."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from . import internals

_VIEW_TRACKING = internals.DispatchKey.ADInplaceOrView


def storage_at(address: int, size: int, device: torch.device) -> torch.UntypedStorage:
    storage: torch.UntypedStorage = internals.storage_from_pointer(address, device, size)
    return storage


def bare(tensor: torch.Tensor) -> torch.Tensor:
    """The same bytes, with nothing of a subclass, which may even misreport its shape."""
    if type(tensor) in (torch.Tensor, torch.nn.Parameter):
        return tensor
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        with internals.without_subclass_functions():
            return torch.Tensor.detach(tensor)
    alias: torch.Tensor = internals.make_subclass(torch.Tensor, tensor)
    return alias


def has_strides(tensor: torch.Tensor) -> bool:
    return not tensor.is_nested and tensor.layout is torch.strided


def other_holders(storage: torch.UntypedStorage) -> int:
    """How many tensors and slices keep it alive."""
    return int(internals.storage_holders(internals.storage_identity(storage))) - 1


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def bytes_at(address: int, size: int, device: torch.device) -> torch.Tensor:
    return bytes_of(storage_at(address, size, device))


def host_bytes_at(address: int, size: int, owner: object) -> torch.Tensor:
    """Keeps `owner` alive, since collecting it would leave the tensor dangling."""
    memory = (ctypes.c_uint8 * size).from_address(address)
    vars(memory)["owner"] = owner
    return torch.frombuffer(memory, dtype=torch.uint8)


def elements_spanned(shape: Sequence[int], stride: Sequence[int]) -> int:
    """From a tensor's first element to its last, gaps included."""
    if 0 in shape:
        return 0
    return 1 + sum((count - 1) * step for count, step in zip(shape, stride, strict=True))


def span_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Where its bytes begin and end in its storage."""
    begin = int(tensor.storage_offset()) * tensor.element_size()
    return begin, begin + elements_spanned(tensor.shape, tensor.stride()) * tensor.element_size()


def bytes_versioned_with(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    """`bytes_of(storage)`, sharing the counter by which writes to `tensor` show."""
    with internals.inference_mode(False):
        alias = tensor.detach()
        alias.data = bytes_of(storage)
        return alias


def copy_sign_bits(template: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """torch conjugates and negates views lazily, by a flag."""
    if template.is_conj():
        internals.set_conj(tensor, True)
    if template.is_neg():
        internals.set_neg(tensor, True)
    return tensor


def _shaped_like(template: torch.Tensor, flat: torch.Tensor, offset: int) -> torch.Tensor:
    view = flat.as_strided(template.shape, template.stride(), offset)
    return copy_sign_bits(template, view)


def view_like(template: torch.Tensor, flat_bytes: torch.Tensor) -> torch.Tensor:
    with internals.inference_mode(False):
        whole = flat_bytes[: len(flat_bytes) - len(flat_bytes) % template.element_size()]
        return _shaped_like(template, whole.view(template.dtype), int(template.storage_offset()))


def geometry_of(template: torch.Tensor, storage_bytes: int) -> torch.Tensor:
    """For working out views, with no values behind it."""
    return view_like(template, torch.empty(storage_bytes, dtype=torch.uint8, device="meta"))


def tensor_like(
    template: torch.Tensor, storage: torch.UntypedStorage, origin: int = 0
) -> torch.Tensor:
    """A tensor over `storage` that torch cannot tell from a parameter such as `template`. The
    storage holds the template's bytes from `origin` on."""
    offset: Any = template.storage_offset()
    if origin:
        offset = max(0, offset - origin // template.element_size())
    with internals.inference_mode(False):
        base = torch.empty(0, dtype=template.dtype, device=storage.device)
        if not template.requires_grad:
            base.set_(storage, offset, template.shape, template.stride())
            return copy_sign_bits(template, base)
        # matmul chooses its kernel by this flag, which views take from their base.
        base.set_(storage).requires_grad_()
        # A view, or autocast would keep a cast copy of every weight.
        # Within dispatch torch tracks no views, and this one would lose the flag.
        internals.set_grad_enabled(False)
        with internals.excluding_dispatch_key(_VIEW_TRACKING, False):
            return _shaped_like(template, base, offset)


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """In which a NaN equals itself, and the two zeros differ."""
    return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))


def as_words(first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """In the dtype that compares fastest. Both are flat uint8, and of one size."""
    is_even = not (first.data_ptr() % 8 or second.data_ptr() % 8 or len(first) % 8)
    is_even = is_even and not (first.storage_offset() % 8 or second.storage_offset() % 8)
    dtype = torch.int64 if is_even else torch.uint8
    return first.view(dtype), second.view(dtype)


def same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Both are flat uint8, of one size and on one device."""
    return torch.equal(*as_words(first, second))
