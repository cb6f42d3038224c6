"""The tensor that stands for an offloaded weight wherever it is read.

It reports the compute device and has no memory of its own. It overrides `__torch_dispatch__` only
(see dispatch.py), which lies below autograd and torch's choice of fused paths, so torch behaves as
with a plain one.
"""

from __future__ import annotations

import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from aimdo_core.base.errors import UsageError
from aimdo_core.engine.tickets import NO_TICKET, Ticket
from aimdo_core.sources.ram import Ram
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.compile_guards import never_compiled
from aimdo_core.torch_compat.plain_tensors import (
    bare,
    bytes_of,
    copy_sign_bits,
    span_of,
    storage_at,
    tensor_like,
    view_like,
)
from aimdo_core.weights.exporting import export_copy, export_storage, storage_of, storage_to_save
from aimdo_core.weights.materialising import is_in_a_call, materialisation_of
from aimdo_core.weights.pointers import address_of
from aimdo_core.weights.shared_storage import SharedStorage
from aimdo_core.weights.weight import PARAMETER, Role, Weight

from . import handles
from .composites import OWN_KEY
from .geometry import Geometry, geometry_like, remembered_plain, shared_geometry
from .identity import own_class, swap_tensor, users_attributes, wrap_like

_NO_MEMORY = (
    "A weight offloaded by aimdo has no memory of its own, and this code, or an earlier "
    "`plain.data = weight`, needs some: give it weight.clone() instead."
)
# CPU-only builds can guard only writable pointers. A key that we never reach, and
# that has no kernels, makes a plain tensor that took over our metadata raise instead of crash.
_NO_KERNELS = internals.DispatchKeySet(internals.parse_dispatch_key("CustomRNGKeyId"))
_EXTRA_KEYS = OWN_KEY if internals.forbid_storage_access else OWN_KEY | _NO_KERNELS


class WeightView(torch.Tensor):
    """What a weight's tensors share, whether they report the device or the host."""

    _weight: Weight

    __torch_function__ = internals.no_torch_function

    def __new__(
        cls, data: torch.Tensor, requires_grad: bool | None = None, **attributes: Any
    ) -> Any:
        """Libraries make a tensor's replacement with `type(old)(values, **vars(old))`."""
        is_parameter = attributes.get(internals.IS_PARAMETER, cls is OffloadedTensor)
        if requires_grad is None and not is_parameter:
            return data.detach()
        return nn.Parameter(
            data, data.is_floating_point() if requires_grad is None else requires_grad
        )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @property
    def data(self) -> torch.Tensor:
        data: torch.Tensor = internals.data_property.__get__(self)
        return data

    @data.setter
    @never_compiled
    def data(self, value: torch.Tensor) -> None:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(value).__name__}")
        if value is not self:
            self._take_data(value)

    def _take_data(self, value: torch.Tensor) -> None:
        if not swap_tensor(self, wrap_like(self, bare(value).detach())):
            raise UsageError(
                f"cannot move {self._weight.name!r} to {value.device} while autocast has a copy of "
                "it on another thread: let that block end first"
            )

    def _point_at(self, view: Any) -> None:
        internals.data_property.__set__(self, view)
        self._weight = view._weight

    def share_memory_(self) -> Any:
        return self  # as for any tensor on a GPU

    def __format__(self, spec: str) -> str:
        return format(self.item() if self.dim() == 0 else str(self), spec)

    def tolist(self) -> Any:
        return self._weight.host_view(self).tolist()

    def _exported(self) -> torch.Tensor:
        """A plain CPU tensor over the host bytes, whose memory may be handed out."""
        return view_like(self, bytes_of(export_storage(self._weight)))

    def numpy(self, *, force: bool = False) -> Any:
        if self.is_cpu and (force or not self.requires_grad):
            return self._exported().numpy()
        return self.clone().numpy(force=force)  # or raises what torch raises

    def _to_save(self) -> torch.Tensor:
        return view_like(self, bytes_of(storage_to_save(self._weight)))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Saved as a plain CPU tensor, so that the file opens without aimdo."""
        plain: Any = wrap_like(self, self._to_save())
        return plain.__reduce_ex__(protocol)

    def __copy__(self) -> Any:
        return wrap_like(self, self.detach())


class OffloadedTensor(WeightView):
    # The address last leased, and a plain tensor over it with this `requires_grad`.
    _plain: tuple[int, bool, Any] = (0, False, None)
    _ticket: Ticket = NO_TICKET
    _geometry: Geometry | None = None
    # The geometry in which compiled code last took it, and that view.
    _view: tuple[Any, Any] = (None, None)

    # In place of a weight, while torch.compile traces.
    _traced_handle: torch.Tensor | None = None

    @cached_property
    def _handle(self) -> torch.Tensor:
        """The compiler's guards ask for this and the next in every call, for every weight."""
        traced = self._traced_handle
        return handles.handle_of(self._weight) if traced is None else traced

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        if geometry := self._geometry:
            return ["_handle"], (geometry.dtype, geometry.device, geometry.layout[2])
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
        tensor: OffloadedTensor = internals.make_wrapper_subclass(
            OffloadedTensor, size, stride, offset, dtype=dtype, device=device
        )
        tensor._traced_handle = handle
        return tensor

    def _take_data(self, value: torch.Tensor) -> None:
        if isinstance(value, WeightView) and value._weight.model.device.torch_device == self.device:
            self._point_at(wrap(value._weight, bare(value) if own_class(value) else value))
            return
        weight, values = self._weight, bare(value) if own_class(value) else value
        weight.settle()
        is_cache = weight.role is Role.BUFFER and is_in_a_call(weight)
        if values.device == self.device and weight.offloaded and is_dense(values) and not is_cache:
            self._point_at(replacement_for(weight, values))
        else:
            super()._take_data(value)

    def _point_at(self, view: OffloadedTensor) -> None:
        super()._point_at(view)
        self._plain = OffloadedTensor._plain
        self._view, self._geometry = OffloadedTensor._view, None
        self._ticket = NO_TICKET
        vars(self).pop("_handle", None)
        if view._weight.role is not Role.PARAMETER:
            self._set_memory(None)
            if real := materialisation_of(view._weight):
                real.attach(self)

    def _set_memory(self, memory: torch.Tensor | None) -> None:
        """What C++ code finds behind it. Only another tensor's metadata lifts a ban on pointers."""
        with internals.without_function_modes(), internals.without_python_dispatch():
            template = getattr(self, "_bare", self)  # a user's class may misreport its shape
            duplicate = blank(OffloadedTensor, template, template.device)
            if memory is None:
                _forbid_pointers(duplicate)
            else:
                internals.set_storage(duplicate, memory)
            internals.data_property.__set__(self, duplicate)

    if TYPE_CHECKING:  # subclasses.py defines it

        def as_proxy_for(self, kind: type[torch.Tensor]) -> OffloadedTensor: ...

    @never_compiled
    def data_ptr(self) -> int:
        if self._traced_handle is not None:
            return 0
        weight = self._weight
        if self.is_cpu and not (weight.model.calls or is_in_a_call(weight)):
            return self._exported().data_ptr()  # for host code, and with no lease
        may_be_cache = weight.role is Role.BUFFER and self.is_floating_point()
        address = address_of(weight, may_be_cache=may_be_cache)
        if address is None:
            raise UsageError(f"this view of {weight.name!r} outlived offloading: take a new one")
        return address + self.storage_offset() * self.element_size()  # type: ignore[return-value]

    def untyped_storage(self) -> torch.UntypedStorage:
        if self._traced_handle is not None:
            return super().untyped_storage()
        return storage_of(self._weight)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        weight = self._weight
        whole = wrap(weight, torch.empty(weight.size, dtype=torch.uint8, device="meta")).clone()
        is_captured = weight.model.device.captures_this_stream()
        storage = whole.untyped_storage() if is_captured else export_copy(weight, whole)
        return tensor_like(self, storage).__dlpack__(*args, **kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self._traced_handle is not None:
            return f"OffloadedTensor(size={tuple(self.shape)})"
        return f"Offloaded for {self.device}:\n{self._weight.host_view(self)!r}"

    def __deepcopy__(self, memo: dict[int, Any]) -> OffloadedTensor:
        duplicate = wrap(copy.deepcopy(self._weight, memo), self)
        duplicate.requires_grad = self.requires_grad
        memo[id(self)] = duplicate
        vars(duplicate).update(copy.deepcopy(users_attributes(self), memo))
        if isinstance(self, nn.Parameter):
            setattr(duplicate, internals.IS_PARAMETER, True)
        return duplicate


class Untraceable(OffloadedTensor):
    """For code that takes a traceable tensor apart, to swap it or to measure it."""

    @property
    def __tensor_flatten__(self) -> Any:
        raise AttributeError("__tensor_flatten__")


def blank(kind: type, template: torch.Tensor, device: Any, offset: int | None = None) -> Any:
    """With the template's dtype and geometry, and no memory."""
    start = template.storage_offset() if offset is None else offset
    geometry = (template.shape, template.stride(), start)
    keys = _EXTRA_KEYS if kind is OffloadedTensor else OWN_KEY
    with internals.inference_mode(False):
        tensor = internals.make_wrapper_subclass(
            kind, *geometry, dtype=template.dtype, device=device, _extra_dispatch_keys=keys
        )
    return copy_sign_bits(template, tensor)


def _forbid_pointers(tensor: torch.Tensor) -> None:
    """C++ code that takes one gets an exception, and not a null."""
    if internals.forbid_storage_access:
        internals.forbid_storage_access(tensor, _NO_MEMORY)
    else:
        internals.forbid_writable_pointers(tensor)


def wrap(weight: Weight, template: torch.Tensor, offset: int | None = None) -> OffloadedTensor:
    """A tensor over `weight` with the dtype and geometry of `template`."""
    return wrap_as(weight, geometry_like(template, weight, offset))


def wrap_as(weight: Weight, geometry: Geometry) -> OffloadedTensor:
    """A training step makes five for each use of a weight, so every call here shows."""
    if torch.is_inference_mode_enabled():
        with internals.inference_mode(False):
            return wrap_as(weight, geometry)
    tensor: OffloadedTensor = internals.make_wrapper_subclass(
        OffloadedTensor,
        *geometry.layout,
        dtype=geometry.dtype,
        device=geometry.device,
        _extra_dispatch_keys=_EXTRA_KEYS,
    )
    if geometry.is_conj or geometry.is_neg:
        internals.set_conj(tensor, geometry.is_conj)
        internals.set_neg(tensor, geometry.is_neg)
    tensor._weight, tensor._geometry = weight, geometry
    _forbid_pointers(tensor)
    if weight.role is not PARAMETER and (real := materialisation_of(weight)):
        real.attach(tensor)
    return tensor


def weights_viewed_by(tensors: list[OffloadedTensor]) -> list[Weight]:
    return list(dict.fromkeys(tensor._weight for tensor in tensors))


def replacement_for(
    former: Weight, values: torch.Tensor, cast_of: OffloadedTensor | None = None
) -> OffloadedTensor:
    """A new weight that is `values`, for as long as anybody else can see those."""
    shared = SharedStorage(values.untyped_storage(), *span_of(values))
    with internals.inference_mode(False):
        unfilled = torch.empty(shared.storage.nbytes(), dtype=torch.uint8, device="cpu")
    weight = Weight(former.model, former.name, Ram(unfilled), former.role, [values], cast_of)
    weight.share(shared)
    old, new = former.segment, weight.segment
    new.work, new.is_embedding = old.work, old.is_embedding
    return wrap(
        weight, values, int(values.storage_offset()) - shared.origin // values.element_size()
    )


def plain_at(tensor: OffloadedTensor, address: int) -> torch.Tensor:
    """A plain tensor in its likeness, over the memory that its weight has been leased at."""
    entry, requires_grad = tensor._plain, tensor.requires_grad
    if entry[0] != address or entry[1] is not requires_grad:
        known = remembered_plain(shared_geometry(tensor), address, requires_grad)
        if not known:
            storage = storage_at(address, tensor._weight.size, tensor.device)
            known.append(tensor_like(tensor, storage))
        entry = tensor._plain = (address, requires_grad, known[0])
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


def is_movable(tensor: torch.Tensor) -> bool:
    """The same, or of a class that holds its own bytes."""
    if isinstance(tensor, WeightView):
        return False
    return is_dense(bare(tensor) if own_class(tensor) else tensor)


def reshaping_refused(func: Any, tensor: WeightView) -> UsageError:
    return UsageError(
        f"{func} would change the shape or storage of the offloaded {tensor._weight.name!r} in "
        "place: assign the result to its .data instead"
    )
