"""The tensor that stands for an offloaded weight wherever it is read.

It reports the compute device and has no memory of its own. It overrides `__torch_dispatch__` only
(see dispatch.py), which lies below autograd and torch's choice of fused paths, so torch behaves as
with a plain one.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from aimdo_core.base.errors import UsageError
from aimdo_core.engine.leasing import lasting_address
from aimdo_core.engine.weight import Weight
from aimdo_core.packing import format as packing
from aimdo_core.sources.ram import Ram
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.compile_guards import never_compiled
from aimdo_core.torch_compat.plain_tensors import bytes_of, copy_sign_bits, storage_at, tensor_like

from . import handles

_NO_MEMORY = (
    "A weight offloaded by aimdo has no memory of its own, and this code, or an earlier "
    "`plain.data = weight`, needs some: give it weight.clone() instead."
)
# CPU-only builds can guard only writable pointers. A key that we never reach, and
# that has no kernels, makes a plain tensor that took over our metadata raise instead of crash.
_NO_KERNELS = internals.DispatchKeySet(internals.parse_dispatch_key("CustomRNGKeyId"))


class OffloadedTensor(torch.Tensor):
    _weight: Weight
    # The address last leased, and a plain tensor over it with this `requires_grad`.
    _plain: tuple[int, bool, Any] = (0, False, None)

    # In place of a weight, while torch.compile traces.
    _traced_handle: torch.Tensor | None = None

    __torch_function__ = internals.no_torch_function

    @property
    def _handle(self) -> torch.Tensor:
        traced = self._traced_handle
        return handles.handle_of(self._weight) if traced is None else traced

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["_handle"], (self.dtype, self.device, self.storage_offset())

    def _stable_hash_for_caching(self) -> str:
        return str((self.shape, self.stride(), self.requires_grad, self.__tensor_flatten__()))

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor], context: Any, size: Any, stride: Any
    ) -> OffloadedTensor:
        dtype, device, offset = context
        handle = inner["_handle"]
        if handles.is_real(handle):
            template = torch.empty_strided(size, stride, dtype=dtype, device="meta")
            return wrap(handles.weight_of(handle), template, offset)
        tensor = _without_memory(size, stride, offset, dtype, device)
        tensor._traced_handle = handle
        return tensor

    @property
    def data(self) -> torch.Tensor:
        data: torch.Tensor = internals.data_property.__get__(self)
        return data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value is self:
            return
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(value).__name__}")
        model = self._weight.model
        if not isinstance(value, OffloadedTensor):
            if value.device != self.device or not self._weight.offloaded or not is_dense(value):
                model.begin_edit()
                if not become(self, as_parameter_like(self, value)):
                    raise UsageError(
                        f"cannot move {self._weight.name!r} to {value.device} while a view of it "
                        "or a graph is alive: delete those, or call aimdo.restore(model) first"
                    )
                return
            model.begin_edit()
            with torch.inference_mode(False):
                host = value.detach().to("cpu", copy=True)
                weight = Weight(model, self._weight.name, Ram(bytes_of(host.untyped_storage())))
            old, new = self._weight.segment, weight.segment
            new.work, new.looked_up = old.work, old.looked_up
            new.packable = value.dtype in packing.DTYPES
            value = wrap(weight, host)
        internals.data_property.__set__(self, value)
        self._weight, self._plain = value._weight, OffloadedTensor._plain

    @never_compiled
    def data_ptr(self) -> int:
        if self._traced_handle is not None:
            return 0
        weight = self._weight
        if self.is_cpu and not weight.model.calls:
            return weight.lend_host_view(self).data_ptr()  # for host code, and with no lease
        weight.model.forms.make_addressable()
        address = lasting_address(weight)
        if address is None:
            raise UsageError(f"this view of {weight.name!r} outlived offloading: take a new one")
        return address + self.storage_offset() * self.element_size()  # type: ignore[return-value]

    def untyped_storage(self) -> torch.UntypedStorage:
        """The host copy, by which libraries can tell tied weights."""
        if self._traced_handle is not None:
            return super().untyped_storage()
        storage = self._weight.source.storage_without_loading()
        return self._weight.lend_storage() if storage is None else storage

    def share_memory_(self) -> OffloadedTensor:
        return self  # as for any tensor on a GPU

    def __format__(self, spec: str) -> str:
        return format(self.item() if self.dim() == 0 else str(self), spec)

    def tolist(self) -> Any:
        return self._weight.host_view(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if force or (self.device.type == "cpu" and not self.requires_grad):
            return self._weight.lend_host_view(self).numpy()
        return self.clone().numpy()  # raises what torch raises

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.clone().__dlpack__(*args, **kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self._traced_handle is not None:
            return f"OffloadedTensor(size={tuple(self.shape)})"
        return f"Offloaded for {self.device}:\n{self._weight.host_view(self)!r}"

    def __deepcopy__(self, memo: dict[int, Any]) -> OffloadedTensor:
        twin = wrap(copy.deepcopy(self._weight, memo), self)
        twin.requires_grad = self.requires_grad
        memo[id(self)] = twin
        vars(twin).update(copy.deepcopy(users_attributes(self), memo))
        if isinstance(self, nn.Parameter):
            setattr(twin, internals.IS_PARAMETER, True)
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Saved as a plain CPU tensor, so that the file opens without aimdo."""
        weight = self._weight
        values = weight.lend_host_view(self) if weight.is_in_ram else weight.host_view(self)
        plain: Any = as_parameter_like(self, values)
        return plain.__reduce_ex__(protocol)


class Untraceable(OffloadedTensor):
    """For code that takes a traceable tensor apart, to swap it or to measure it."""

    @property
    def __tensor_flatten__(self) -> Any:
        raise AttributeError("__tensor_flatten__")


def _without_memory(
    size: Any, stride: Any, offset: Any, dtype: torch.dtype, device: torch.device, **options: Any
) -> OffloadedTensor:
    return internals.make_wrapper_subclass(  # type: ignore[no-any-return]
        OffloadedTensor, size, stride, offset, dtype=dtype, device=device, **options
    )


def wrap(weight: Weight, template: torch.Tensor, offset: int | None = None) -> OffloadedTensor:
    """A tensor over `weight` with the dtype and geometry of `template`."""
    with torch.inference_mode(False):
        tensor = _without_memory(
            template.shape,
            template.stride(),
            template.storage_offset() if offset is None else offset,
            template.dtype,
            weight.model.device.torch_device,
            _extra_dispatch_keys=None if internals.forbid_storage_access else _NO_KERNELS,
        )
    # C++ code that takes its pointer gets an exception, and not a null.
    if internals.forbid_storage_access:
        internals.forbid_storage_access(tensor, _NO_MEMORY)
    else:
        internals.forbid_writable_pointers(tensor)
    copy_sign_bits(template, tensor)
    tensor._weight = weight
    return tensor


def plain_at(tensor: OffloadedTensor, address: int) -> torch.Tensor:
    """A plain tensor in its likeness, over the memory that its weight has been leased at."""
    entry = tensor._plain
    if entry[:2] != (address, tensor.requires_grad):
        storage = storage_at(address, tensor._weight.size, tensor.device)
        entry = tensor._plain = (address, tensor.requires_grad, tensor_like(tensor, storage))
    plain: torch.Tensor = entry[2]
    return plain


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor is nothing but its bytes, so that they can stand for it."""
    return (
        type(tensor) in (torch.Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and tensor.numel() > 0
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_complex() or tensor.is_neg())
    )


def users_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    ours = ("_weight", "_plain", internals.IS_PARAMETER)
    return {name: value for name, value in vars(tensor).items() if name not in ours}


def as_parameter_like(original: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`values`, dressed as `original` is: a parameter or not, with its flag and attributes."""
    with torch.inference_mode(False):
        if isinstance(values, OffloadedTensor):
            dressed = values.requires_grad_(original.requires_grad)
            setattr(dressed, internals.IS_PARAMETER, True)
        elif isinstance(original, nn.Parameter):
            dressed = nn.Parameter(values, original.requires_grad)
        else:
            dressed = values.detach()
    vars(dressed).update(users_attributes(original))
    return dressed


def become(tensor: torch.Tensor, replacement: torch.Tensor) -> bool:
    """Turns `tensor` into `replacement` for all who hold it, as `Module.to` would, if torch can."""
    hooks: dict[str, dict[int, Callable[..., Any]] | None] = {
        name: getattr(tensor, name) for name in internals.HOOK_TABLES
    }
    grad = tensor.grad if tensor.is_leaf else None
    if grad is not None:
        replacement.grad = grad.to(replacement.device, replacement.dtype)
    for name, registered in hooks.items():
        if registered:
            setattr(replacement, name, registered)
    try:
        torch.utils.swap_tensors(tensor, replacement)  # type: ignore[no-untyped-call]
    except RuntimeError:  # a view, a graph or a weak reference holds on to the old one
        return False
    for name, registered in hooks.items():
        if registered:
            setattr(tensor, name, registered)
    return True
