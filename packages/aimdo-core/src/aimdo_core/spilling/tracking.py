"""The large storages that a model's operators have touched, and whether each may move."""

from __future__ import annotations

import gc
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from aimdo_core.base.patching import Patch
from aimdo_core.base.sizes import MIB
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.compile_guards import never_compiled
from aimdo_core.torch_compat.plain_tensors import has_strides, other_holders
from aimdo_core.torch_compat.storage_layout import address_of

# A move has a fixed cost of about what this much takes to cross the bus, several times over.
MIN_BYTES = MIB
# Bounds the search, which may stray into the program's data.
MOST_SEARCHED = 200_000
_FIXED, _CLAIMED = "aimdo_address_is_known", "aimdo_moves_by_its_use"
# These take an address for one launch, and do not keep it.
_LAUNCHERS = ("triton.", f"{internals.INDUCTOR.rpartition('.')[0]}.")
_NOT_SEARCHED = (type, ModuleType, FunctionType, FrameType, CodeType, str, int)
_LOCALS_ARE_COPIED = sys.version_info < (3, 13)
_USE_LOCALS = {"locals", "vars", "exec", "eval"}

# Held from finding that a storage may move until it has, so that nobody is given the old address.
moving = threading.RLock()


def fix(storage: torch.UntypedStorage) -> None:
    """It never moves from now on. Its Python object lasts as long as it does."""
    with moving:
        vars(storage)[_FIXED] = True


def fixed_address(tensor: Tensor) -> int:
    """As `data_ptr` gives it, at half the cost."""
    fix(tensor.untyped_storage())
    return internals.raw_address(tensor)


def is_fixed(storage: torch.UntypedStorage) -> bool:
    return _FIXED in vars(storage)


def is_claimed(storage: torch.UntypedStorage) -> bool:
    return _CLAIMED in vars(storage)


def claim(storage: torch.UntypedStorage) -> None:
    """Its owner moves it, as it knows when it is next used. So it is not tracked."""
    vars(storage)[_CLAIMED] = True


@never_compiled
def _give_address(stock: Callable[..., Any], owner: Any, /, *args: Any) -> Any:
    caller = internals.frame_above(1).f_back  # past the patch
    if not (caller and caller.f_globals.get("__name__", "").startswith(_LAUNCHERS)):
        if isinstance(owner, torch.UntypedStorage):
            fix(owner)
        elif type(owner) is Tensor and internals.has_storage(owner):
            with internals.without_function_modes():
                fix(owner.untyped_storage())
    return stock(owner, *args)


_REQUIRED = "a spilled tensor may move from under a raw pointer: set aimdo.configure(spill=False)"
PATCHES = tuple(
    Patch(f"torch:{target}", _give_address, _REQUIRED)
    for target in (
        "Tensor.data_ptr",
        *["Tensor.const_data_ptr"] * hasattr(Tensor, "const_data_ptr"),  # older versions lack it
        "UntypedStorage.data_ptr",
        f"UntypedStorage.{internals.SHARE_WITH_PROCESS}",
    )
)


class Tracked(weakref.ref[torch.UntypedStorage]):
    __hash__, __eq__ = object.__hash__, object.__eq__
    identity: int
    address: int
    size: int
    in_ram: bool
    views: weakref.WeakValueDictionary[int, Tensor]
    last_use = 0
    site: int = 0  # of that use: see forecast.py

    def storage(self) -> torch.UntypedStorage | None:
        if (storage := self()) is not None:
            internals.own(storage)
        return storage

    def fix(self) -> None:
        if (storage := self.storage()) is not None:
            fix(storage)

    def may_move(self, *, is_operand: bool = False) -> bool:
        """Not while C++ holds it: an extension may be between taking a pointer and using it, as it
        calls an operator. So every holder must be a tensor that only Python holds."""
        storage = self.storage()
        if storage is None or is_fixed(storage) or is_claimed(storage) or not storage.resizable():
            return False
        if (address_of(storage), storage.nbytes()) != (self.address, self.size):
            return False
        views = list(self.views.values())
        for view in views:
            internals.own(view)
        bases = [base for view in views if (base := internals.base_of(view)) is not None]
        of_views = Counter(map(id, bases))
        holders = {id(each): each for each in (*views, *bases) if _views(each, self.identity)}
        return len(holders) == other_holders(storage) and all(
            not internals.is_copy_on_write(each)
            and (is_operand or internals.holders_of(each) == 1 + of_views[key])
            for key, each in holders.items()
        )


def _views(tensor: Tensor, identity: int) -> bool:
    return internals.storage_identity(tensor.untyped_storage()) == identity


class Tracker:
    def __init__(self, device: torch.device, is_in_ram: Callable[[int], bool | None]) -> None:
        """`is_in_ram` answers None for an address that is neither in VRAM nor in its stead."""
        self._device, self._is_in_ram = device, is_in_ram
        self._by_identity: dict[int, Tracked] = {}
        self._dead: list[Tracked] = []  # appended to by C, where Ctrl-C cannot be lost
        self.graphs_may_read = False  # any tensor that we have not seen being made

    def __iter__(self) -> Iterator[Tracked]:
        return iter([each for each in self._by_identity.values() if each() is not None])

    def track(self, tensor: Tensor, *, is_new: bool = False) -> Tracked | None:
        if type(tensor) is not Tensor or tensor.device != self._device or not _is_dense(tensor):
            return None
        storage = tensor.untyped_storage()
        if (size := storage.nbytes()) < MIN_BYTES or is_claimed(storage):
            return None
        identity, address = internals.storage_identity(storage), address_of(storage)
        tracked = self._by_identity.get(identity)
        if tracked is None or tracked() is None or tracked.address != address:
            if (
                not (address and storage.resizable())
                or (in_ram := self._is_in_ram(address)) is None
            ):
                return None
            tracked = Tracked(storage, self._dead.append)
            tracked.identity, tracked.address, tracked.size = identity, address, size
            tracked.in_ram, tracked.views = in_ram, weakref.WeakValueDictionary()
            if self.graphs_may_read and not is_new:
                fix(storage)
            self._by_identity[identity] = tracked
        tracked.views[id(tensor)] = tensor
        return tracked

    def take_dead(self) -> Iterator[Tracked]:
        while self._dead:
            tracked = self._dead.pop()
            if self._by_identity.get(tracked.identity) is tracked:
                del self._by_identity[tracked.identity]
            yield tracked

    def fix_all(self) -> None:
        for tracked in self:
            tracked.fix()

    def search(self) -> None:
        """Takes in what the running modules can reach, which was made before we looked."""
        waiting, seen = running_modules()[1], set[int]()
        for each in waiting:  # which grows, so that the nearest come first
            if id(each) in seen or issubclass(type(each), _NOT_SEARCHED):
                continue
            seen.add(id(each))
            if issubclass(type(each), Tensor):
                self.track(each)
            elif len(waiting) < MOST_SEARCHED:
                waiting += filter(gc.is_tracked, gc.get_referents(each))


def _is_dense(tensor: Tensor) -> bool:
    return has_strides(tensor) and not tensor.is_quantized and internals.has_storage(tensor)


def _may_look_into(frame: FrameType) -> bool:
    """Looking rewrites the frame's one snapshot, which its code or a debugger may be using."""
    is_in_use = frame.f_trace or not _USE_LOCALS.isdisjoint(frame.f_code.co_names)
    return not (_LOCALS_ARE_COPIED and is_in_use)


def running_modules() -> tuple[nn.Module | None, list[Any]]:
    """The outermost whose method this thread is in, and the locals from there inwards."""
    found: list[Any] = []
    count, outermost = 0, None
    is_traced = callable(sys.gettrace()) or callable(sys.getprofile())
    frame: FrameType | None = internals.frame_above(0).f_back
    while frame:
        if frame.f_code.co_argcount and frame.f_globals is not globals() and _may_look_into(frame):
            named = frame.f_locals
            found += named.values()
            if issubclass(type(first := named.get(frame.f_code.co_varnames[0])), nn.Module):
                count, outermost = len(found), first
            # A snapshot would keep what the frame lets go of. After a tracer's call, though,
            # Python writes it back to the frame.
            if _LOCALS_ARE_COPIED and sys.getrefcount(named) <= 3 and not is_traced:
                named.clear()
        frame = frame.f_back
    return outermost, found[:count]
