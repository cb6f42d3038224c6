"""Makes tensors of a module the weights of a model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from aimdo_core.base.errors import ExhaustedError, warn_once
from aimdo_core.base.sizes import MIB, format_size
from aimdo_core.device.device import Device
from aimdo_core.engine.model import Model
from aimdo_core.memory.file import NO_NOTICE, Safety
from aimdo_core.sources.origins import Origins
from aimdo_core.sources.ram import ALIGNMENT, Ram
from aimdo_core.tensor.host_view import HostView, is_pending
from aimdo_core.tensor.identity import own_class, wrap_like
from aimdo_core.tensor.offloaded import OffloadedTensor, is_dense, is_movable, wrap
from aimdo_core.torch_compat.internals import apply_of, own_parameters, stock_apply
from aimdo_core.torch_compat.plain_tensors import bare, bytes_of, other_holders, span_of
from aimdo_core.weights.weight import Role, Weight

from . import inventory, overrides
from .inventory import Inner, attached_in, inner_tensors, is_wrapper, own_tensors, weights_behind
from .replacer import Replacer
from .spans import MIN_EMBEDDING_BYTES, Named, Span, find_embeddings, find_spans
from .unread_results import UnreadResults

_Changes = list[tuple[torch.Tensor, OffloadedTensor]]
_SAMPLE_BYTES = 4096
WORTH_A_WARNING_BYTES = 16 * MIB  # of tensors that stay on the device
COPIES_WORTH_A_WARNING_BYTES = 256 * MIB


def _is_blank(span: Span) -> bool:
    """As a cache or a workspace is at first, and no weight."""
    values = bytes_of(span.storage())
    return not (values[:_SAMPLE_BYTES].any() or values.any())


def is_small_enough(span: Span, device: Device) -> bool:
    """To be materialised under the limit. Plain parameters need not be, and the rest stay."""
    return 2 * span.size <= device.limits.capacity


def is_worth_streaming(span: Span, device: Device) -> bool:
    return is_small_enough(span, device) and not (span.role is Role.BUFFER and _is_blank(span))


def dense_spans(module: nn.Module, device: Device) -> list[Span]:
    """Buffers that are on a GPU already stay there: an extension may have their addresses."""
    staying = inventory.staying_parameters(module)
    parameters = [pair for pair in module.named_parameters() if id(pair[1]) not in staying]
    buffers = [(name, t) for name, t in module.named_buffers() if t.is_cpu and not t.requires_grad]
    return spans_to_take((pair for pair in (*parameters, *buffers) if is_dense(pair[1])), device)


def spans_to_take(tensors: Named, device: Device) -> list[Span]:
    spans = find_spans(tensors)
    return [s for s in spans if s.role is Role.PARAMETER or is_worth_streaming(s, device)]


def inner_spans(parameters: Named) -> list[Span]:
    inners = ((name, inner) for name, each in parameters for inner in inner_tensors(each))
    return find_spans(((f"{name}.{i.attribute}", i.tensor) for name, i in inners), Role.PARAMETER)


def _copy_of(tensor: torch.Tensor, device: Device) -> torch.Tensor:
    """Aligned as a move to the device would leave it."""
    begin, end = span_of(tensor)
    skew = device.runtime.skew_for(tensor.data_ptr() % ALIGNMENT)
    if not skew:
        return tensor.clone()
    memory = torch.empty(ALIGNMENT + end - begin, dtype=torch.uint8, device="cpu")
    start = (skew - memory.data_ptr()) % ALIGNMENT
    storage = memory.untyped_storage()[start : start + end - begin]
    storage.copy_(tensor.untyped_storage()[begin:end])
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


def _move(device: Device, origins: Origins, tensor: torch.Tensor) -> torch.Tensor:
    """Where the device's memory is the host's, moving alone would leave a tensor in its file."""
    if tensor.is_meta:
        return tensor
    if is_movable(tensor) and origins.is_mapped(bare(tensor).untyped_storage()):
        tensor = wrap_like(tensor, _copy_of(bare(tensor).detach(), device))
    return tensor.to(device.torch_device)


@dataclass
class LoadContext:
    """What is known of the modules that a loader has made."""

    origins: Origins
    # It has the weights that were taken while the loader ran, before their model was known.
    pending: Model
    # Runs an action, so that `origins` learns of its copies.
    watch: Callable[[Callable[[], None]], None]
    unread: UnreadResults


class Converter:
    def __init__(self, module: nn.Module, model: Model, context: LoadContext | None = None) -> None:
        self.module, self.model, self._context = module, model, context
        self._embeddings, self.replace = find_embeddings(module), Replacer(module).replace
        self._origins = context.origins if context else Origins(model.device.library)
        self._copied_bytes = 0
        if not context:
            self._origins.survey()

    def take(self, span: Span, *, as_alias: bool = False) -> None:
        """Empties the span."""
        self._look_for_file(span)
        as_alias = as_alias and not (span.source or self._origins.is_mapped(span.storage()))
        self._offload(span, self._embeddings, self.replace, as_alias=as_alias)

    def _offload(
        self,
        span: Span,
        embeddings: set[int],
        put: Callable[[_Changes], None],
        *,
        as_alias: bool = False,
    ) -> None:
        storage = bare(span.tensors[0]).untyped_storage()
        changes = list(span.offload_into(self.model, embeddings, as_alias=as_alias))
        weight = changes[0][1]._weight
        put(changes)
        changes.clear()
        span.tensors.clear()
        self._stop_sharing(weight, storage)

    def _stop_sharing(self, weight: Weight, storage: torch.UntypedStorage) -> None:
        """After `.cuda()`, no tensor from before is the model's. Usually there is none left."""
        ram, device = weight.source, self.model.device
        if not isinstance(ram, Ram) or ram.private:
            return
        is_held = other_holders(storage) > 1
        # What torch cannot resize may be an array's memory, or another process's.
        if storage.resizable() and not (is_held or storage.is_shared()):
            ram.private = True
            return
        if not device.system_has_ram_for(weight.size):
            raise ExhaustedError(
                f"no RAM for a copy of {weight.name!r}, whose memory the program may still use: "
                "before you offload the model, delete the state dict that it came from or gave"
            )
        weight.move_to_private_ram()
        self._copied_bytes += weight.size * is_held
        if self._copied_bytes >= COPIES_WORTH_A_WARNING_BYTES:
            warn_once(
                f"over {format_size(COPIES_WORTH_A_WARNING_BYTES)} of weights are copied, because "
                "the program still holds their memory, as in a state dict: delete that first"
            )

    def take_pending(self) -> None:
        """The weights that were taken while a loader ran, but for those that must stay."""
        staying = inventory.staying_parameters(self.module)
        room = self._context and self._context.pending
        for name, tensor in (*self.module.named_parameters(), *self.module.named_buffers()):
            if not is_pending(tensor):
                weights = [each for each in weights_behind([tensor]) if each.model is room]
            elif id(tensor) in staying:
                self.replace([(tensor, tensor._weight.host_view(tensor))])
                continue
            else:
                weights = [tensor._weight]
            for weight in weights:
                if is_pending(tensor) and not isinstance(tensor, nn.Parameter):
                    weight.role = Role.BUFFER  # a loader may have had it before it was either
                is_large = weight.size >= MIN_EMBEDDING_BYTES and weight.role is Role.PARAMETER
                weight.segment.is_embedding = is_large and id(tensor) in self._embeddings
                weight.move_to(self.model, name)

    def _look_for_file(self, span: Span) -> None:
        if span.source:
            return
        storage = bare(span.tensors[0]).untyped_storage()
        span.source = extent = self._origins.extent_of(span.name, storage, span.begin, span.end)
        if self._context or not extent:
            return
        # The program did not ask to run from the file, and `.cuda()` would have left it behind.
        file = extent.file
        if file.safety == Safety.UNGUARDED and file.fits_in_ram():
            warn_once(
                f"weights that are mapped from {file.path.parent} are copied into RAM, because "
                f"{NO_NOTICE}. With checkpoint=, they stay in their file"
            )
            span.source = None

    def take_shared(self, tensors: Iterable[torch.Tensor]) -> None:
        """Those that were assigned from an offloaded model's state dict."""
        for view in [each for each in tensors if isinstance(each, HostView)]:
            weight = view._weight
            shared = weight.offloaded and weight.model.device is self.model.device
            self.replace([(view, wrap(weight, view) if shared else weight.host_view(view))])

    def take_quantised(self, part: nn.Module, prefix: str) -> None:
        """By way of the device, if the format may quantise or repack itself as it goes there."""
        tensors = own_tensors(part)
        own_bytes = (tensor for tensor in tensors if own_class(tensor) and is_movable(tensor))
        wrapped = any(map(is_wrapper, own_parameters(part).values()))
        if wrapped or any(type(tensor).to is not torch.Tensor.to for tensor in own_bytes):
            if weights_behind(tensors):
                overrides.install(part)
            if self._context:
                self._context.watch(partial(self._send_to_device, part))
            else:
                self._send_to_device(part)
        self.take_as_they_are(part, prefix)

    def take_as_they_are(self, part: nn.Module, prefix: str) -> None:
        """Its quantised tensors. Then patches the part, if it has any weight."""
        parameters = list(part.named_parameters(prefix, recurse=False))
        inners = [inner for _, parameter in parameters for inner in inner_tensors(parameter)]
        self._take_with(inner_spans(parameters), inners)
        self._take_own_bytes(part, prefix)
        if weights_behind(own_tensors(part)):
            overrides.install(part)

    def move_the_rest(self, part: nn.Module, recurse: bool = True) -> None:
        apply_of(part)(partial(_move, self.model.device, self._origins), recurse)

    def _send_to_device(self, part: nn.Module) -> None:
        parameters = own_parameters(part)
        aliases = {
            name: inventory.aliases_in(part, tensor)
            for name, tensor in parameters.items()
            if tensor is not None and own_class(tensor)
        }
        stock_apply(part, lambda tensor: tensor.to(self.model.device.torch_device), recurse=False)
        for name, inners in aliases.items():
            for inner in inners:
                inner.replace(bare(parameters[name]))

    def _take_own_bytes(self, part: nn.Module, prefix: str) -> None:
        device, attached = self.model.device, attached_in(part)
        own = (*part.named_parameters(prefix, False), *part.named_buffers(prefix, False))
        named = [(name, tensor) for name, tensor in own if own_class(tensor)]
        named += [(f"{prefix}.{each.attribute}".lstrip("."), each.tensor) for each in attached]
        held, spans = set(map(id, own_tensors(part))), []
        for span in find_spans(named, Role.QUANTISED):
            # What its class leaves on the host is not for the device.
            on_device = span.tensors[0].device == device.torch_device
            belongs = on_device or not held.isdisjoint(map(id, span.tensors))
            if belongs and is_worth_streaming(span, device):
                spans.append(span)
        self._take_with(spans, attached, part)

    def _take_with(
        self, spans: list[Span], inners: list[Inner], part: nn.Module | None = None
    ) -> None:
        held = set(map(id, own_tensors(part))) if part else set()

        def put(changes: _Changes) -> None:
            self.replace(pair for pair in changes if id(pair[0]) in held)
            for old, new in changes:
                for inner in inners if id(old) not in held else ():
                    if inner.tensor is old:
                        inner.replace(wrap_like(old, new))

        for span in spans:
            if not span.tensors[0].is_meta:  # or a loader has yet to fill it
                self._look_for_file(span)
                self._offload(span, set(), put)
