"""The CPU tensor that stands for an offloaded weight in a state dict.

It is an ordinary tensor over the host bytes, but for two things. Its operators pass through here,
so every write reaches the weight. And moving it to the CPU copies, as it does from a GPU.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, TypeGuard

import torch

from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.arguments import map_tensors, tensors_in
from aimdo_core.torch_compat.compile_guards import never_compiled
from aimdo_core.torch_compat.internals import storage_identity
from aimdo_core.torch_compat.plain_tensors import bytes_of, geometry_of, span_of, view_like
from aimdo_core.weights.exporting import export_storage
from aimdo_core.weights.weight import Weight

from .composites import past_own_key, serve_at_own_key
from .identity import wrap_like
from .offloaded import WeightView, blank, reshaping_refused
from .reshaping import geometry_after
from .traits import traits_of


class HostView(WeightView):
    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _run(func, args, kwargs or {})

    def _snapshot(self) -> torch.Tensor:
        weight = self._weight
        is_here = weight.is_pending or weight.model.device.torch_device == self.device
        return self if is_here else self.clone()

    def cpu(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.Tensor.cpu(self._snapshot(), *args, **kwargs)

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        moved = torch.Tensor.to(self, *args, **kwargs)
        where = kwargs.get("device", args[0] if args else None)
        names_a_device = isinstance(where, (str, torch.device, torch.Tensor))
        return self._snapshot() if moved is self and names_a_device else moved

    def become_ordinary(self) -> None:
        """Only if it is pending. It shares its memory with the other tensors of its weight."""
        with internals.inference_mode(False):
            self._take_data(view_like(self, self._weight.load().host))

    def share_memory_(self) -> Any:
        if not self._weight.is_pending:
            return self
        self.become_ordinary()
        return torch.Tensor.share_memory_(self)  # type: ignore[no-untyped-call]

    def data_ptr(self) -> int:
        return self._exported().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return export_storage(self._weight)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._exported().__dlpack__(*args, **kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._weight.host_view(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(wrap_like(self, self._weight.host_view(self)), memo)


def is_pending(tensor: object) -> TypeGuard[HostView]:
    """Whether it is a loader's CPU tensor, whose memory has been freed before it is offloaded."""
    return type(tensor) is HostView and tensor._weight.is_pending


def _lay_over(view: HostView, storage: torch.UntypedStorage) -> None:
    with internals.without_python_dispatch(), internals.inference_mode(False):
        internals.set_storage(view, bytes_of(storage))


def host_view_of(weight: Weight, plain: torch.Tensor) -> HostView:
    """`plain` is a view of the weight's host bytes. C++ code may read them, but not write."""
    view: HostView = blank(HostView, plain, "cpu")
    view._weight = weight
    _lay_over(view, plain.untyped_storage()[:])
    internals.forbid_writable_pointers(view)
    return view


def unread_view_of(weight: Weight, template: torch.Tensor, offset: int | None = None) -> HostView:
    """For a weight that stays in its file until an operator reads this."""
    view: HostView = blank(HostView, template, "cpu", offset)
    view._weight = weight
    internals.forbid_writable_pointers(view)
    return view


@never_compiled
def _may_take_memory(tensor: torch.Tensor, other: torch.Tensor) -> Any:
    """torch asks this, and nothing else, before `tensor.data = other`."""
    if isinstance(other, HostView) and not isinstance(tensor, WeightView):
        _lay_over(other, export_storage(other._weight))
    return past_own_key(internals.MAY_TAKE_MEMORY, tensor, other)


serve_at_own_key(internals.MAY_TAKE_MEMORY, _may_take_memory)


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    traits = traits_of(func)
    if traits.needs_decomposing:
        return func.decompose(*args, **kwargs)
    if traits.reshapes_in_place and isinstance(args[0], HostView):
        return _reshape(func, args[0], args[1:], kwargs)
    if traits.view and isinstance(args[0], HostView) and not args[0]._weight.source.takes_ram:
        weight = args[0]._weight
        views = func(geometry_of(args[0], weight.size), *args[1:], **kwargs)
        return map_tensors(partial(unread_view_of, weight), views)
    hosts: dict[Weight, torch.Tensor] = {}

    def call() -> Any:
        return _call(func, args, kwargs, hosts, traits.communicates or traits.reshapes_in_place)

    for view in tensors_in(traits.written_arguments(args, kwargs), HostView):
        call = partial(_writing, view, hosts, call)
    return call()


def _reshape(func: Any, view: HostView, args: Any, kwargs: dict[str, Any]) -> HostView:
    weight = view._weight
    if (geometry := geometry_after(func, view, args, kwargs)) is None:
        raise reshaping_refused(func, view)
    if weight.is_in_ram:
        view._point_at(host_view_of(weight, weight.host_view(geometry)))
    else:
        view._point_at(unread_view_of(weight, geometry))
    return view


def _writing(view: HostView, hosts: dict[Weight, torch.Tensor], call: Callable[[], Any]) -> Any:
    results = []

    def change(host: torch.Tensor) -> None:
        hosts[view._weight] = host
        results.append(call())

    view._weight.write(change, span_of(view))
    return results[0]


def _call(func: Any, args: Any, kwargs: Any, hosts: dict[Weight, torch.Tensor], kept: bool) -> Any:
    originals: dict[int, tuple[torch.Tensor, HostView]] = {}

    def unwrap(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, HostView):
            return tensor
        weight = tensor._weight
        if not (weight.source.takes_ram or _uploads(func, args, kwargs)):
            weight.load()  # it may be running on the CPU
        if weight not in hosts:
            hosts[weight] = weight.read()
        plain = tensor._exported() if kept else view_like(tensor, hosts[weight])
        if _uploads(func, args, kwargs):
            return plain.clone()  # the driver rejects a copy that runs out of page-locked memory
        originals[id(plain)] = (plain, tensor)
        return plain

    def rewrap(output: torch.Tensor) -> torch.Tensor:
        if id(output) in originals:
            return originals[id(output)][1]
        if type(output) is torch.Tensor and output.layout == torch.strided and not output.is_nested:
            for weight, host in hosts.items():
                storages = (output.untyped_storage(), host.untyped_storage())
                if len(set(map(storage_identity, storages))) == 1:
                    return host_view_of(weight, output)
        return output

    return map_tensors(rewrap, func(*map_tensors(unwrap, args), **map_tensors(unwrap, kwargs)))


def _uploads(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if func is internals.TO_COPY:
        return bool(kwargs.get("device", args[0].device) != args[0].device)
    return func is torch.ops.aten.copy_.default and not args[0].is_cpu
