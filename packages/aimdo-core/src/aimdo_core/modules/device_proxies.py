"""Weights for a program that keeps its models on the host, and asks for their tensors one by one.

The program's own tensors stay as they are. Each gets a proxy on the device, which is offloaded if
it is large.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import nn

from aimdo_core.device.device import Device
from aimdo_core.engine.lease import release_all
from aimdo_core.engine.model import Model
from aimdo_core.engine.packing_policy import choose_packing
from aimdo_core.engine.preloading import preloading
from aimdo_core.memory.file import viewed_at
from aimdo_core.memory.huge_pages import HUGE_PAGE_BYTES, bytes_in_huge_pages
from aimdo_core.sources.casts import cast_of
from aimdo_core.sources.derived import Derive, Derived
from aimdo_core.sources.extent import Extent
from aimdo_core.sources.origins import Origins
from aimdo_core.sources.ram import Ram
from aimdo_core.sources.source import Source
from aimdo_core.tensor.identity import own_class, wrap_like
from aimdo_core.tensor.offloaded import OffloadedTensor, is_movable, plain_at, wrap
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.plain_tensors import bare, span_of, tensor_like
from aimdo_core.weights.leasing import Leases, hold, lease_all, run_leased
from aimdo_core.weights.weight import Role, Weight

from .converter import is_small_enough
from .inventory import is_wrapper
from .late_derivation import LateDerivation
from .spans import MIN_EMBEDDING_BYTES, MIN_WEIGHT_BYTES, Span, find_spans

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


def _strided_as(template: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """Views flat bytes, and does not keep the template."""
    dtype, shape, stride = template.dtype, template.shape, template.stride()
    return lambda flat: flat.view(dtype).as_strided(shape, stride)


def _views_a_file(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and bool(viewed_at(tensor.data_ptr(), tensor.nbytes))


def _span_of(name: str, tensor: torch.Tensor, device: Device) -> Span | None:
    """None if it is to stay on the device."""
    span = next(iter(find_spans([(name, bare(tensor).detach())])), None)
    return span if span and (not own_class(tensor) or is_small_enough(span, device)) else None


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

    def copy(self) -> torch.Tensor:
        """For deriving another weight, in the midst of whose lease no pass may begin."""

        def copied(part: torch.Tensor) -> torch.Tensor:
            if not isinstance(part, OffloadedTensor):
                return part.clone()
            weight = part._weight
            weight.model.uses_left += 1
            return run_leased([weight], lambda got: plain_at(part, got[weight].address).clone())

        return self._rebuild(list(map(copied, self._parts)))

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
            if not proxy.weights:
                proxy.is_on_file = all(map(_views_a_file, taken_apart(tensor)[0]))
        return proxy

    def as_input(self, name: str, tensor: torch.Tensor) -> DeviceProxy:
        """The same, of one that another weight is derived with."""
        is_new = (id(tensor), tensor.data_ptr()) not in self._shared
        proxy = self.sharing(name, tensor)
        for weight in proxy.weights if is_new else ():
            weight.segment.goes_last, weight.segment.packable = True, False
        return proxy

    def keeping(
        self,
        name: str,
        tensor: torch.Tensor,
        *,
        is_embedding: bool = False,
        first_part: torch.Tensor | None = None,
    ) -> DeviceProxy:
        """Of a passing tensor, whose values it keeps in RAM: but for a part that is derived."""
        return self._proxy_of(name, tensor, is_embedding, copy=True, first_part=first_part)

    def casting(
        self, name: str, tensor: torch.Tensor, dtype: torch.dtype, *, is_embedding: bool
    ) -> DeviceProxy:
        """Of a plain and contiguous host tensor, in another dtype."""
        device, like = self.model.device, torch.empty_like(tensor, dtype=dtype, device="meta")
        whole = self._source_by(lambda stored, result: result.copy_(stored), tensor, like)
        part = self._derived(
            name,
            tensor,
            like,
            lambda stored: cast_of(stored, tensor.dtype, dtype, device) or whole(stored),
        )
        if part is None:
            return self.keeping(name, tensor.to(device.torch_device).to(dtype))
        part._weight.segment.is_embedding = is_embedding and like.nbytes >= MIN_EMBEDDING_BYTES
        return DeviceProxy([part], itemgetter(0))

    def deriving(
        self, name: str, tensor: torch.Tensor, like: torch.Tensor, derive: Derive
    ) -> OffloadedTensor | None:
        """A part in the likeness of `like`. `derive` fills one on the device, given a copy there of
        the host's `tensor` that it must not change. None if either is to stay on the device."""
        return self._derived(name, tensor, like, self._source_by(derive, tensor, like))

    def _source_by(
        self, derive: Derive, tensor: torch.Tensor, like: torch.Tensor
    ) -> Callable[[Source], Source]:
        as_stored, as_result = _strided_as(bare(tensor)), _strided_as(bare(like))
        begin, end = span_of(bare(like))

        def derive_bytes(stored: torch.Tensor, result: torch.Tensor) -> None:
            derive(as_stored(stored), as_result(result))

        return lambda stored: Derived(stored, end - begin, derive_bytes, self.model.device)

    def _derived(
        self,
        name: str,
        tensor: torch.Tensor,
        like: torch.Tensor,
        derived_from: Callable[[Source], Source],
    ) -> OffloadedTensor | None:
        span, template = _span_of(name, tensor, self.model.device), bare(like)
        if not span or template.nbytes < MIN_WEIGHT_BYTES:
            return None
        role, self._has_grown = Role.QUANTISED if own_class(like) else Role.PARAMETER, True
        with self.model.lock, internals.inference_mode(False):
            source = derived_from(self._source_of(span))
            return wrap(Weight(self.model, name, source, role, [template]), template, 0)

    def _proxy_of(
        self,
        name: str,
        tensor: torch.Tensor,
        is_embedding: bool,
        *,
        copy: bool,
        first_part: torch.Tensor | None = None,
    ) -> DeviceProxy:
        parts, rebuild = taken_apart(tensor)
        names = [name, *(f"{name}.scales{at}" for at in range(1, len(parts)))]
        with self.model.lock, internals.inference_mode(False):
            is_embedding = is_embedding and not (is_wrapper(tensor) or own_class(tensor))
            for at, part in enumerate(parts):
                is_given = at == 0 and first_part is not None
                values = first_part if is_given else self._part(names[at], part, is_embedding, copy)
                assert values is not None
                parts[at] = wrap_like(part, values) if own_class(part) else values
        # In the caller's mode, since a wrapper that was made outside inference has no views in it.
        return DeviceProxy(parts, rebuild)

    def _part(
        self, name: str, tensor: torch.Tensor, is_embedding: bool, copy: bool
    ) -> torch.Tensor:
        device, values = self.model.device, bare(tensor).detach()
        if not (span := _span_of(name, tensor, device)):
            return values.to(device.torch_device, copy=True)
        if copy:
            ram = self._new_ram(values.nbytes)
            copied = ram.host.view(values.dtype).view(values.shape).copy_(values)
            span = Span(name, 0, values.nbytes, [copied], ram)
        else:
            span.source = self._source_of(span)
        span.role = Role.QUANTISED if own_class(tensor) else Role.PARAMETER
        embeddings = {id(span.tensors[0])} if is_embedding else set()
        [(_, offloaded)] = span.offload_into(self.model, embeddings)
        self._has_grown = True
        return offloaded

    def _source_of(self, span: Span) -> Source:
        if extent := self._extent_of(span):
            return extent
        if self._origins.is_mapped(span.tensors[0].untyped_storage()):
            return span.copy_in_ram()  # it has been changed, and its file may yet be
        return span._memory()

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

    def note_first_use(self, derivation: LateDerivation) -> None:
        derivation.note_first_use()
        self._has_grown = True  # by a weight that can be packed

    def get_ready(self) -> None:
        """After a run of proxies has been made, and before their model runs."""
        self._origins.forget_survey()
        self._is_surveyed = False
        self.model.device.replan(self.model.demand)
        self.model.wake()

    @contextmanager
    def calling(self, input_size: int, *, compress: bool | None) -> Iterator[None]:
        """Marks a pass over all its weights. Passes are otherwise counted from their uses."""
        model = self.model
        if self._has_grown:
            choose_packing(model, compress)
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
