"""One layer of a dynamic patcher's model, which ComfyUI takes to be resident for ever."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from aimdo_comfyui import _session
from aimdo_comfyui._comfy import PARAMETERS, Layer
from aimdo_comfyui._comfy_patches import Use
from aimdo_core.modules.device_proxies import DeviceProxies, DeviceProxy, taken_apart
from aimdo_core.torch_compat.compile_guards import never_compiled

from .patched_weights import PatchedWeight

SIGNATURE = (-1, 0)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.holder: LayerProxy | None = None  # of leases
        self.latest: object = None  # stands for the last to be faulted, until any is unpinned


_thread = _Thread()


def end_uses() -> None:
    """Some callers never unpin."""
    if _thread.holder:
        _thread.holder.release()


class LayerProxy(_session.LayerProxy):
    """Its tensors come from the host's, as they are. Those that are patched or cast are derived
    from those on the device.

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
        self._patched: dict[str, PatchedWeight] = {}
        self.unused: set[str] = set()  # of those, since their patches changed
        self._made_from: dict[str, object] = {}
        self._release: Callable[[], None] | None = None
        self._pins = 0
        self._is_prompt: bool | None = None  # False for good, once it has overlapped another
        self._has_functions = False

    def get_watermark(self) -> int:
        return 1 << 30

    # ---- As a model is loaded ----

    def attach(self) -> None:
        """Until this, a new one has changed nothing."""
        layer = self._layer
        layer.allocation = (self, 0, self._in_vbar[2])
        for name in PARAMETERS:
            if not self._is_current(name):
                self._take(name)
        self._has_functions = layer.has_functions
        layer.forget()
        self._show_offloaded()

    def give_back(self) -> None:
        if _thread.holder is self:
            self.release()
        self._has, self._patched, self.unused = {}, {}, set()
        if (self._layer.allocation or (None,))[0] is self:
            self._layer.allocation = self._in_vbar
        self._layer.forget()

    def _identity(self, name: str) -> object:
        layer = self._layer
        if (tensor := layer.host_tensor(name)) is None:
            return None
        return id(tensor), tensor.data_ptr(), layer.dtype_on_device(name), layer.is_patched(name)

    def _is_current(self, name: str) -> bool:
        """If patches have changed, ComfyUI would read all its host tensors again."""
        layer, proxy = self._layer, self._has.get(name)
        is_fixed = bool(proxy and proxy.is_on_file) and not layer.is_patched(name)
        is_same = self._made_from.get(name) == self._identity(name)
        return is_same and (layer.has_signature or is_fixed)

    def _take(self, name: str) -> None:
        layer, proxies, key = self._layer, self._proxies, f"{self._name}.{name}".lstrip(".")
        is_same = self._made_from.pop(name, None) == self._identity(name)
        patched, _ = self._patched.pop(name, None), self._has.pop(name, None)
        self.unused.discard(name)
        if (tensor := layer.host_tensor(name)) is None:
            return
        dtype = layer.dtype_on_device(name)
        if layer.is_patched(name):
            if not (is_same and patched and patched.can_take_other_patches):
                patched = PatchedWeight(proxies, key, layer, name)
            patched.take_patches(layer, name)
            self._patched[name] = patched
            self.unused.add(name)
        elif dtype == tensor.dtype:
            is_in_order = all(part.is_contiguous() for part in taken_apart(tensor)[0])
            tensor = tensor if is_in_order else tensor.contiguous()
            self._has[name] = proxies.sharing(key, tensor, is_embedding=self._is_embedding)
        else:
            tensor = tensor.contiguous()
            self._has[name] = proxies.casting(key, tensor, dtype, is_embedding=self._is_embedding)
        self._made_from[name] = self._identity(name)

    def _show_offloaded(self) -> None:
        self._show({name: proxy.tensor for name, proxy in self._has.items()})

    def _show(self, tensors: dict[str, torch.Tensor]) -> None:
        self._layer.show(SIGNATURE, tensors.get("weight"), tensors.get("bias"))

    # ---- At each use ----

    @never_compiled
    def fault(self) -> tuple[int, int]:
        if not self.unused:
            self._prepare(self._has)
        _thread.latest = id(self)
        return SIGNATURE

    def _prepare(self, has: dict[str, DeviceProxy]) -> None:
        if holder := _thread.holder:  # whose place in the ring might keep these out
            holder._is_prompt = self._is_prompt = False
            self._pins += holder is self
            self._show({name: proxy.copy_past_the_ring() for name, proxy in has.items()})
        elif self._has_functions:
            self._show({name: proxy.tensor.clone() for name, proxy in has.items()})
        elif self._is_prompt and self._proxies.may_hold(has.values()):
            self._proxies.hold(has, self._keep)
        else:
            self._show({name: proxy.tensor for name, proxy in has.items()})

    @never_compiled
    def unpin(self) -> None:
        if self._is_prompt is None and _thread.latest == id(self):
            self._is_prompt = True
        _thread.latest = None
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

    # ---- At the first use after its patches have changed ----

    @never_compiled
    def resolve_first_use(self, resolve: Callable[..., Any], use: Use) -> Any:
        """In place of ComfyUI's `resolve`, which gives a faulted layer's tensors."""
        if not use.return_weights:
            return None
        layer, firsts = self._layer, {}
        for name in filter(self.unused.__contains__, PARAMETERS):
            first, self._has[name] = self._patched[name].first_use(resolve, use.of(name))
            self.unused.remove(name)
            if first is not None:
                firsts[name] = layer.apply_functions(name, first)
        self._prepare({name: proxy for name, proxy in self._has.items() if name not in firsts})
        others = resolve(layer.module(), *use)
        if firsts and self._has_functions:  # for a second use before it is unpinned
            self._prepare(self._has)
        elif firsts:
            self._show_offloaded()
        return tuple(firsts.get(*each) for each in zip(PARAMETERS, others, strict=True))
