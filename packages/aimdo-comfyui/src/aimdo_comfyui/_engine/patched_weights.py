"""Weights with a LoRA or a merge, which ComfyUI's own code derives on the device from the file."""

from collections.abc import Callable
from functools import partial
from itertools import count
from operator import itemgetter
from typing import Any

import torch

from aimdo_comfyui._comfy import DynamicPatch, Layer
from aimdo_comfyui._comfy_patches import (
    Use,
    WholePatch,
    failing_if_exhausted,
    gathered_copy,
    map_tensors,
)
from aimdo_core.modules.device_proxies import (
    DeviceProxies,
    DeviceProxy,
    can_have_proxy,
    taken_apart,
)
from aimdo_core.modules.inventory import is_wrapper
from aimdo_core.modules.late_derivation import LateDerivation
from aimdo_core.tensor.identity import own_class, users_attributes
from aimdo_core.torch_compat.plain_tensors import bare

from .product_settings import ProductSettings


class _Inputs:
    """All that a weight is derived from but its own bytes: its patches as they are now, and its
    scales. Large tensors are weights themselves, so they are prefetched, and give way."""

    def __init__(
        self, proxies: DeviceProxies, key: str, tensor: torch.Tensor, patches: Any, *, whole: bool
    ) -> None:
        names = (f"{key}.input{at}" for at in count())

        def proxy_of(value: Any) -> Any:
            is_ours = isinstance(value, torch.Tensor) and can_have_proxy(value)
            # Only the dynamic patcher moves a scalar, which then counts with less precision.
            if not is_ours or own_class(value) or value.is_meta or (whole and not value.ndim):
                return value
            return proxies.as_input(next(names), value)

        parts, self._rebuild = taken_apart(tensor)
        self._scales = [proxies.as_input(next(names), part) for part in parts[1:]]
        self._patches = map_tensors(patches, proxy_of)
        self._whole, self._class = whole, own_class(tensor)
        self._attributes = users_attributes(tensor) if self._class else {}

    def weight(self, stored: torch.Tensor) -> torch.Tensor:
        if self._class:
            stored = stored.as_subclass(self._class)
            vars(stored).update(self._attributes)
        return self._rebuild([stored, *(scale.copy() for scale in self._scales)])

    def patches(self) -> Any:
        """With copies, which an adapter may write to."""

        def copied(value: Any) -> Any:
            if not isinstance(value, DeviceProxy):
                return value
            return value.copy() if self._whole else value.copy().contiguous()

        return map_tensors(self._patches, copied)


def _first_part(tensor: torch.Tensor) -> torch.Tensor:
    return taken_apart(tensor)[0][0]


def patched_as(
    result: torch.Tensor,
    proxies: DeviceProxies,
    key: str,
    original: torch.Tensor,
    patch: WholePatch,
    patches: Any,
) -> DeviceProxy:
    """For the patcher that moves weights, which has just made `result` of `original`."""
    settings = ProductSettings(result.device)

    def derive(stored: torch.Tensor, target: torch.Tensor) -> None:
        apply = partial(patch.apply, inputs.patches(), inputs.weight(stored))
        patched = settings.run(partial(failing_if_exhausted, apply))
        target.copy_(bare(_first_part(patched)))

    part = proxies.deriving(key, _first_part(original), _first_part(result), derive)
    if part is not None:  # after it, which is their order of use
        inputs = _Inputs(proxies, key, original, patches, whole=True)
    return proxies.keeping(key, result, first_part=part)


class _DynamicRecipe:
    """It refers to neither its weight nor its layer, which would then outlive their model."""

    patch: DynamicPatch
    inputs: _Inputs
    first_use: tuple[Callable[..., Any], Use, ProductSettings] | None = None
    results: list[tuple[torch.Tensor, torch.Tensor]] | None = None  # if they are wanted

    def derive(self, stored: torch.Tensor, target: torch.Tensor) -> None:
        assert self.first_use
        (resolve, use, settings), weight = self.first_use, self.inputs.weight(stored)
        if is_quantised := is_wrapper(weight):
            weight, memory = gathered_copy(weight)
        else:
            weight, memory = target.copy_(weight), target.view(-1).view(torch.uint8)
        apply = partial(self.patch.apply, resolve, use, self.inputs.patches(), weight, memory)
        first, later = settings.run(partial(failing_if_exhausted, apply))
        if is_quantised:
            target.copy_(_first_part(later))
        if (results := self.results) is not None:
            results.append((first, later))


class PatchedWeight:
    """Of the dynamic patcher. Its first use with each set of patches says how to derive it."""

    def __init__(self, proxies: DeviceProxies, key: str, layer: Layer, name: str) -> None:
        self._proxies, self._key, self._tensor = proxies, key, layer.host_tensor(name)
        self._stored = stored = _first_part(self._tensor)
        self._is_quantised = is_wrapper(self._tensor)
        dtype = stored.dtype if self._is_quantised else layer.dtype_on_device(name)
        self._like = torch.empty(stored.shape, dtype=dtype, device="meta")
        self._recipe = _DynamicRecipe()
        part = proxies.deriving(key, stored, self._like, self._recipe.derive)
        self._derivation = None if part is None else LateDerivation(part)  # or it is small

    @property
    def can_take_other_patches(self) -> bool:
        return bool(self._derivation and self._derivation.can_change)

    def take_patches(self, layer: Layer, name: str) -> None:
        recipe, patches = self._recipe, layer.patches(name)
        recipe.first_use, recipe.patch = None, DynamicPatch(layer.module(), name)
        if self._derivation:
            self._derivation.await_function()
        recipe.inputs = _Inputs(self._proxies, self._key, self._tensor, patches, whole=False)

    def first_use(
        self, resolve: Callable[..., Any], use: Use
    ) -> tuple[torch.Tensor | None, DeviceProxy]:
        """The weight for that use, unless it is as for the later ones, and the proxy for those."""
        proxies, recipe, derivation = self._proxies, self._recipe, self._derivation
        device, dtype = proxies.model.device.torch_device, self._like.dtype
        # After a failure its home may be filled already.
        recipe.first_use = recipe.first_use or (resolve, use, ProductSettings(device))
        is_exact = not self._is_quantised and use.dtype == (use.compute_dtype or dtype) == dtype
        if derivation and is_exact and dtype.itemsize > 1:
            proxies.note_first_use(derivation)
            return None, DeviceProxy([derivation.tensor], itemgetter(0))

        def take() -> tuple[torch.Tensor, torch.Tensor]:
            if not results:
                target = torch.empty_like(self._like, device=device)
                recipe.derive(self._stored.to(device), target)
            first, later = results[0]
            # It may lie in the lease, and autograd cannot save an inference tensor.
            return first.clone(), later

        results = recipe.results = []
        try:
            first, later = derivation.while_leased(take) if derivation else take()
        finally:
            recipe.results = None
        if not derivation:
            return first, proxies.keeping(self._key, later)
        proxies.note_first_use(derivation)
        return first, proxies.keeping(self._key, later, first_part=derivation.tensor)
