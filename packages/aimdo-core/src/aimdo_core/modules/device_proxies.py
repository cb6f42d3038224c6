"""Weights for a program that keeps its models on the host, and asks for their tensors one by one.

The program's own tensors stay as they are. Each gets a proxy on the device, which is offloaded if
it is large.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from aimdo_core.device.device import Device
from aimdo_core.engine.lease import release_all
from aimdo_core.engine.model import Model
from aimdo_core.engine.packing_policy import PackWhileShort
from aimdo_core.engine.preloading import preloading
from aimdo_core.memory.file import viewed_at
from aimdo_core.memory.huge_pages import HUGE_PAGE_BYTES, bytes_in_huge_pages
from aimdo_core.sources.extent import Extent
from aimdo_core.sources.origins import Origins
from aimdo_core.sources.ram import Ram
from aimdo_core.tensor.identity import own_class, wrap_like
from aimdo_core.tensor.offloaded import OffloadedTensor, is_movable, plain_at
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.plain_tensors import bare, tensor_like
from aimdo_core.weights.leasing import Leases, hold, lease_all
from aimdo_core.weights.weight import Role

from .converter import is_small_enough
from .inventory import is_wrapper
from .spans import Span, find_spans

Rebuild = Callable[[list[torch.Tensor]], torch.Tensor]


def taken_apart(tensor: Any) -> tuple[list[torch.Tensor], Rebuild]:
    """The tensors that hold its bytes, and how to make its like from others."""
    if not is_wrapper(tensor):
        return [tensor], lambda parts: parts[0]
    names, context = tensor.__tensor_flatten__()
    unflatten, size, stride = type(tensor).__tensor_unflatten__, tensor.shape, tensor.stride()

    def rebuild(parts: list[torch.Tensor]) -> torch.Tensor:
        return unflatten(dict(zip(names, parts, strict=True)), context, size, stride)  # type: ignore[no-any-return]

    return [getattr(tensor, name) for name in names], rebuild


def can_have_proxy(tensor: torch.Tensor) -> bool:
    if is_wrapper(tensor) and not hasattr(tensor, "__tensor_flatten__"):
        return False
    return all(is_movable(part) or not part.numel() for part in taken_apart(tensor)[0])


def bytes_in(tensor: torch.Tensor) -> int:
    return sum(bare(part).nbytes for part in taken_apart(tensor)[0])


class DeviceProxy:
    def __init__(self, parts: list[torch.Tensor], rebuild: Rebuild) -> None:
        self._parts, self._rebuild = parts, rebuild
        self.tensor = rebuild(parts)
        self.weights = [part._weight for part in parts if isinstance(part, OffloadedTensor)]
        self.original: torch.Tensor | None = None  # whose bytes it shares, on the host
        self.is_on_file = bool(self.weights) and not self.weights[0].source.takes_ram

    def over(self, leases: Leases) -> torch.Tensor:
        """With no offloaded tensor in it, until those are released."""
        return self._with(lambda part: plain_at(part, leases[part._weight].address))

    def copy_past_the_ring(self) -> torch.Tensor:
        return self._with(lambda part: tensor_like(part, part._weight.temporary_copy()))

    def _with(self, plain: Callable[[OffloadedTensor], torch.Tensor]) -> torch.Tensor:
        if not self.weights:
            return self.tensor
        parts = self._parts
        return self._rebuild([plain(p) if isinstance(p, OffloadedTensor) else p for p in parts])

    def as_parameter(self, like: torch.Tensor) -> torch.Tensor:
        if not is_wrapper(self.tensor):
            return wrap_like(like, bare(self.tensor))
        setattr(self.tensor, internals.IS_PARAMETER, True)
        return self.tensor


class DeviceProxies:
    """Those of one model."""

    def __init__(self, device: Device, module: nn.Module) -> None:
        self.model = Model(device)
        self.model.title = type(module).__name__
        self._origins = Origins(device.library)
        self._is_surveyed = self._has_grown = False
        self._shared = weakref.WeakValueDictionary[object, DeviceProxy]()

    def sharing(
        self, name: str, tensor: torch.Tensor, *, is_embedding: bool = False
    ) -> DeviceProxy:
        """Of a host tensor, whose file or RAM it reads. Tied layers get the same one."""
        key = (id(tensor), tensor.data_ptr())
        if not (proxy := self._shared.get(key)):
            proxy = self._shared[key] = self._proxy_of(name, tensor, is_embedding, copy=False)
            proxy.original = tensor
        return proxy

    def keeping(
        self, name: str, tensor: torch.Tensor, *, is_embedding: bool = False
    ) -> DeviceProxy:
        """Of a passing tensor, whose values it keeps in RAM."""
        return self._proxy_of(name, tensor, is_embedding, copy=True)

    def _proxy_of(
        self, name: str, tensor: torch.Tensor, is_embedding: bool, *, copy: bool
    ) -> DeviceProxy:
        parts, rebuild = taken_apart(tensor)
        names = [name, *(f"{name}.scales{at}" for at in range(1, len(parts)))]
        with self.model.lock, internals.inference_mode(False):
            pairs = zip(names, parts, strict=True)
            is_embedding = is_embedding and not (is_wrapper(tensor) or own_class(tensor))
            parts = [self._part(*pair, is_embedding, copy) for pair in pairs]
        # In the caller's mode, since a wrapper that was made outside inference has no views in it.
        return DeviceProxy(parts, rebuild)

    def _part(
        self, name: str, tensor: torch.Tensor, is_embedding: bool, copy: bool
    ) -> torch.Tensor:
        device, values = self.model.device, bare(tensor).detach()
        span = next(iter(find_spans([(name, values)])), None)
        if not span or (own_class(tensor) and not is_small_enough(span, device)):
            values = values.to(device.torch_device, copy=True)
        else:
            if ram := self._new_ram(values.nbytes) if copy else None:
                copied = ram.host.view(values.dtype).view(values.shape).copy_(values)
                span = Span(name, 0, values.nbytes, [copied])
            else:
                span.extent = self._extent_of(span)
                if not span.extent and self._origins.is_mapped(values.untyped_storage()):
                    ram = span.copy_in_ram()  # it has been changed, and its file may yet be
            span.role = Role.QUANTISED if own_class(tensor) else Role.PARAMETER
            embeddings = {id(span.tensors[0])} if is_embedding else set()
            [(_, values)] = span.offload_into(self.model, embeddings, ram=ram)
            self._has_grown = True
        return wrap_like(tensor, values) if own_class(tensor) else values

    def _new_ram(self, size: int) -> Ram:
        if size < HUGE_PAGE_BYTES:
            return Ram(torch.empty(size, dtype=torch.uint8, device="cpu"))
        return Ram(bytes_in_huge_pages(self.model.device.library, size))

    def _extent_of(self, span: Span) -> Extent | None:
        storage = span.tensors[0].untyped_storage()
        if storage.resizable():
            return None
        if run := viewed_at(storage.data_ptr() + span.begin, span.size):
            return Extent(run.file, span.name, run.offset, run.size)
        if not self._is_surveyed:
            self._origins.survey()
            self._is_surveyed = True
        return self._origins.extent_of(span.name, storage, span.begin, span.end)

    def get_ready(self) -> None:
        """After a run of proxies has been made, and before their model runs."""
        self._origins.forget_survey()
        self._is_surveyed = False
        self.model.device.replan(self.model.demand)
        self.model.wake()

    @contextmanager
    def calling(self, input_size: int, *, compress: bool) -> Iterator[None]:
        """Marks a pass over all its weights. Passes are otherwise counted from their uses."""
        model = self.model
        if compress and self._has_grown:
            PackWhileShort.allow(model)
        has_grown, self._has_grown = self._has_grown, False
        try:
            try:
                with model.lock:
                    model.enter_call(input_size)
                placement = model.placement
                with preloading(placement) if placement and has_grown else nullcontext():
                    yield
            finally:
                model.leave_call()
        except BaseException as error:
            model.leave_call()  # again, for an interrupt may have cut it short
            model.explain_failure(error)
            raise

    def may_hold(self, proxies: Iterable[DeviceProxy]) -> bool:
        """Only operators can measure its work, or read a part of it. Autograd would save it."""
        if self.model.segments.learning or torch.is_grad_enabled():
            return False
        segments = [weight.segment for each in proxies for weight in each.weights]
        return not any(each.is_embedding or each.cached for each in segments)

    def hold(self, proxies: dict[str, DeviceProxy], keep: Callable[..., None]) -> None:
        """Leases them. `keep` gets a plain tensor for each, and what ends the leases."""

        def take(leases: Leases) -> None:
            leases |= lease_all([weight for each in proxies.values() for weight in each.weights])
            tensors = {name: proxy.over(leases) for name, proxy in proxies.items()}
            keep(tensors, partial(release_all, leases.values()))

        hold(self.model.device, take)

    def shed(self, size: int) -> int:
        """Returns the bytes evicted."""
        model, before = self.model, self.model.held_bytes()
        for pool in model.pools():
            if (left := size - before + model.held_bytes()) > 0:
                pool.vbar.shed(left)
        return before - model.held_bytes()
