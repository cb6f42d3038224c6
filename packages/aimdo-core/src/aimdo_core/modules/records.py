"""What offloading has done to a module, kept in one attribute of it."""

import time
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from operator import attrgetter, is_not
from typing import Any, NamedTuple

from torch import Tensor, nn

from aimdo_core.engine.model import Model
from aimdo_core.torch_compat.internals import own_modules, own_parameters

from . import materialising_dicts
from .inventory import weights_behind

RECORD = "_aimdo_patches"
# Looking for replaced weights takes about one part in this many of a model's time.
TIME_PER_LOOK = 400
SECONDS_PER_PART = 1e-6
# With no more than these, it costs little beside the rest of a call's beginning.
FEW_PARTS = 64

_exists = partial(is_not, None)


class Place(NamedTuple):
    """Of a part in an offloaded module."""

    part: weakref.ref[nn.Module]
    module: weakref.ref[nn.Module]
    prefix: str


# By the id of the part, since a module may define its own equality.
places: dict[int, Place] = {}


def note_places(module: nn.Module, parts: dict[str, nn.Module]) -> None:
    for prefix, part in parts.items():
        reference = weakref.ref(part, partial(places.pop, id(part)))
        places[id(part)] = Place(reference, weakref.ref(module), prefix)


class Fingerprint:
    """Which tensors a module had at one moment. It holds none of them."""

    def __init__(self, module: nn.Module, also_offloaded: frozenset[str] = frozenset()) -> None:
        parts = dict(module.named_modules())
        self._parts = list(map(weakref.ref, parts.values()))
        note_places(module, parts)
        self._due_at, self._segment_count = 0.0, 0
        self._held_ids = self._list_held_ids()
        parameters = dict(module.named_parameters(remove_duplicate=False))
        tensors = parameters | dict(module.named_buffers(remove_duplicate=False))
        self.ids = {name: id(tensor) for name, tensor in tensors.items()}
        offloaded = (name for name, tensor in tensors.items() if weights_behind([tensor]))
        self.offloaded_names = also_offloaded.union(offloaded)

    def expire(self) -> None:
        self._due_at, self._held_ids = 0.0, []

    def seems_outdated(self, model: Model) -> bool:
        """Looking costs decoding a few percent. So between quick calls it waits for its turn,
        unless a weight has come or gone, as one usually has."""
        started, count = time.perf_counter(), len(model.segments)
        if len(self._parts) > FEW_PARTS and started < self._due_at and count == self._segment_count:
            return False
        try:
            outdated = self._list_held_ids() != self._held_ids
        except AttributeError:  # a part is gone
            outdated = True
        self._due_at = started + TIME_PER_LOOK * SECONDS_PER_PART * len(self._parts)
        self._segment_count = count
        return outdated

    def list_trained(self) -> list[Tensor]:
        """The parameters that require gradients now."""
        parts = filter(_exists, map(weakref.ref.__call__, self._parts))
        held = chain.from_iterable(map(dict.values, map(own_parameters, parts)))  # type: ignore[arg-type]
        return list(filter(attrgetter("requires_grad"), filter(_exists, held)))

    def _list_held_ids(self) -> list[int]:
        """It runs no Python for each part."""
        parts = list(map(weakref.ref.__call__, self._parts))
        held = chain(map(own_parameters, parts), map(own_modules, parts))  # type: ignore[arg-type]
        return list(map(id, chain.from_iterable(map(dict.values, held))))


@dataclass
class Root:
    """What makes a module the one that was offloaded, rather than a part of it."""

    model: Model
    move_to_cpu: Callable[[nn.Module], nn.Module]
    take_in_replacements: Callable[[nn.Module, bool], None]
    fingerprint: Fingerprint | None = None
    # By name, the parts that may have tensors to offload, and at most how large those are.
    added: MutableMapping[str, nn.Module] = field(default_factory=weakref.WeakValueDictionary)
    added_bytes: int = 0


class Former(NamedTuple):
    """An offloaded parameter, for when it is gone."""

    name: str
    model: weakref.ref[Model]


@dataclass
class Record:
    root: Root | None
    # By attribute name: what we put there, and what was there before, if anything.
    replaced: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    # The module's own offloaded parameters, by attribute name.
    offloaded: dict[str, Former] = field(default_factory=dict)
    is_unread: bool = False  # it is on the CPU: see unread.py


def root_of(module: nn.Module) -> Root | None:
    record: Record | None = vars(module).get(RECORD)
    return record.root if record else None


def without_overrides(attributes: dict[str, Any]) -> None:
    materialising_dicts.remove(attributes)
    _take_off(attributes)


def _take_off(attributes: dict[str, Any]) -> None:
    record = attributes.pop(RECORD, None)
    for name, (ours, previous) in record.replaced.items() if record else ():
        # If somebody has wrapped ours since, it stays: it does no harm with plain weights.
        if attributes.get(name) is ours:
            del attributes[name]
            if previous is not None:
                attributes[name] = previous


class Attributes(dict[str, Any]):
    """The `__dict__` of a patched module. Our patches are bound to that module, so a copy of it,
    such as DataParallel makes for a replica, must come without them."""

    def copy(self) -> dict[str, Any]:
        attributes = dict(dict.items(self))
        _take_off(attributes)
        return attributes

    # With its own `__iter__`, `dict(this)` and `update` ask for each item in the usual way.
    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def keys(self) -> Any:
        return self.copy().keys()

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.items())
