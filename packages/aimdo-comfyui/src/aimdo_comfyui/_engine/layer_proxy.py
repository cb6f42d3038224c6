"""One layer of a dynamic patcher's model, which ComfyUI takes to be resident for ever."""

import threading
import weakref
from collections.abc import Callable

import torch
from torch import nn

from aimdo_comfyui import _session
from aimdo_comfyui._comfy import PARAMETERS, Layer
from aimdo_core.modules.device_proxies import DeviceProxies, DeviceProxy, bytes_in, taken_apart
from aimdo_core.modules.inventory import is_wrapper
from aimdo_core.modules.spans import MIN_WEIGHT_BYTES
from aimdo_core.torch_compat.compile_guards import never_compiled

SIGNATURE = (-1, 0)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.holder: LayerProxy | None = None  # of leases
        self.latest: object = None  # stands for the last to be faulted, until any is unpinned
        self.filling = weakref.WeakSet["LayerProxy"]()


_thread = _Thread()


def end_uses() -> None:
    """Some callers never unpin."""
    if _thread.holder:
        _thread.holder.release()
    for proxy in list(_thread.filling):
        proxy.keep_filling()


class LayerProxy(_session.LayerProxy):
    """Its tensors come from the host's, as they are. Those that are patched or cast are filled by
    ComfyUI's own code at their first use, and then kept.

    ComfyUI gets offloaded tensors at first. A layer that is seen to be unpinned promptly gets plain
    ones over a lease from then on, which cost the host less, and which native kernels can read.
    """

    # Newer versions ask whether the layer lies below its VBAR's watermark.
    base_addr = 0

    def __init__(self, name: str, layer: Layer, proxies: DeviceProxies) -> None:
        assert layer.allocation
        self._name, self._layer, self._proxies = name, layer, proxies
        self._in_vbar = layer.allocation
        self._is_embedding = isinstance(layer.module(), nn.Embedding)
        self._has: dict[str, DeviceProxy] = {}
        self._lacks: list[str] = []
        self._made_from: dict[str, object] = {}
        self._memory: torch.Tensor | None = None
        self._release: Callable[[], None] | None = None
        self._pins = 0
        self._is_prompt: bool | None = None  # False for good, once it has overlapped another
        self._has_functions = False

    def get_watermark(self) -> int:
        return 1 << 30

    # ---- As a model is loaded ----

    def drop_outdated(self) -> None:
        """If patches have changed, ComfyUI would read all its host tensors again."""
        is_dirty = not self._layer.has_signature
        for name, proxy in list(self._has.items()):
            if self._made_from[name] != self._identity(name) or (is_dirty and not proxy.is_on_file):
                del self._has[name]
        self._note_changes()

    def bytes_to_keep(self) -> int:
        """In RAM, beyond what it has."""
        layer, size = self._layer, 0
        for name in filter(self._is_computed, self._missing()):
            tensor = layer.host_tensor(name)
            cast_bytes = tensor.numel() * layer.dtype_on_device(name).itemsize
            size += bytes_in(tensor) if is_wrapper(tensor) else cast_bytes
        return size

    def attach(self) -> None:
        """Until this, a new one has changed nothing."""
        layer = self._layer
        layer.allocation = (self, 0, self._in_vbar[2])
        for name in self._missing():
            if self._is_computed(name):
                continue
            tensor, dtype = layer.host_tensor(name), layer.dtype_on_device(name)
            self._take(name, tensor if dtype == tensor.dtype else tensor.to(dtype), passing=False)
        self._has_functions = layer.has_functions
        layer.forget()
        self._note_changes()

    def free_ram(self) -> int:
        kept = {name: proxy for name, proxy in self._has.items() if proxy.original is None}
        for name in kept:
            del self._has[name]
        self._note_changes()
        return sum(weight.size for proxy in kept.values() for weight in proxy.weights)

    def give_back(self) -> None:
        if _thread.holder is self:
            self.release()
        self._has, self._memory = {}, None
        if (self._layer.allocation or (None,))[0] is self:
            self._layer.allocation = self._in_vbar
        self._layer.forget()

    def _missing(self) -> list[str]:
        present = (name for name in PARAMETERS if self._layer.host_tensor(name) is not None)
        return [name for name in present if name not in self._has]

    def _identity(self, name: str) -> object:
        layer = self._layer
        if (tensor := layer.host_tensor(name)) is None:
            return None
        return id(tensor), tensor.data_ptr(), layer.dtype_on_device(name), layer.is_patched(name)

    def _is_computed(self, name: str) -> bool:
        """A small cast is not worth an upload of the whole layer."""
        layer, tensor = self._layer, self._layer.host_tensor(name)
        is_cast = layer.dtype_on_device(name) != tensor.dtype
        return (
            layer.is_patched(name)
            or (is_cast and tensor.nbytes >= MIN_WEIGHT_BYTES)
            or not all(part.is_cpu and part.is_contiguous() for part in taken_apart(tensor)[0])
        )

    def _take(self, name: str, tensor: torch.Tensor, *, passing: bool) -> None:
        make = self._proxies.keeping if passing else self._proxies.sharing
        key = f"{self._name}.{name}".lstrip(".")
        self._has[name] = make(key, tensor, is_embedding=self._is_embedding)
        self._made_from[name] = self._identity(name)

    def _note_changes(self) -> None:
        self._lacks = self._missing()
        self._show_offloaded()

    def _show_offloaded(self) -> None:
        if self._lacks:
            self._layer.show(None, None, None)
        else:
            self._show({name: proxy.tensor for name, proxy in self._has.items()})

    def _show(self, tensors: dict[str, torch.Tensor]) -> None:
        self._layer.show(SIGNATURE, tensors.get("weight"), tensors.get("bias"))

    # ---- At each use ----

    @never_compiled
    def fault(self) -> tuple[int, int]:
        holder, has = _thread.holder, self._has
        if self._memory is not None:
            self.keep_filling()
        if self._lacks:
            self._begin_filling()
        elif holder:  # whose place in the ring might keep these out
            holder._is_prompt = self._is_prompt = False
            self._pins += holder is self
            self._show({name: proxy.copy_past_the_ring() for name, proxy in has.items()})
        elif self._has_functions:
            self._show({name: proxy.tensor.clone() for name, proxy in has.items()})
        elif self._is_prompt and self._proxies.may_hold(has.values()):
            self._proxies.hold(has, self._keep)
        else:
            self._show_offloaded()
        _thread.latest = id(self)
        return SIGNATURE

    @never_compiled
    def unpin(self) -> None:
        if self._is_prompt is None and _thread.latest == id(self):
            self._is_prompt = True
        _thread.latest = None
        if self._memory is not None:
            self.keep_filling()
            return
        if _thread.holder is self:
            self._pins -= 1
            if not self._pins:
                self.release()
        else:
            self._show_offloaded()

    def _keep(self, tensors: dict[str, torch.Tensor], release: Callable[[], None]) -> None:
        self._show(tensors)
        _thread.holder, self._pins, self._release = self, 1, release

    def release(self) -> None:
        release, self._release, _thread.holder = self._release, None, None
        self._show_offloaded()
        if release:
            release()

    # ---- While ComfyUI fills it ----

    def _begin_filling(self) -> None:
        for other in list(_thread.filling):
            if not other._layer.is_in_use:
                other.keep_filling()
        device = self._proxies.model.device
        self._memory = torch.empty(self._in_vbar[2], dtype=torch.uint8, device=device.torch_device)
        _thread.filling.add(self)
        device.wait()  # ComfyUI writes on another stream, and queued kernels may have had it last

    def memory(self) -> torch.Tensor | None:
        return self._memory

    def keep_filling(self) -> None:
        """Unless it was cut short."""
        self._memory = None
        _thread.filling.discard(self)
        try:
            for name in self._lacks if self._layer.is_filled else ():
                self._take(name, self._layer.device_tensor(name), passing=True)
        finally:
            self._note_changes()
