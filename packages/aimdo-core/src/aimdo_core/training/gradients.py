"""Gradients stay where they are made, unless they would push weights out.

Those that have to outlast another batch's forward pass wait in RAM. Each comes back just before
autograd adds to it, in the order of the last backward pass, and then leaves again.
"""

from collections.abc import Mapping
from functools import partial
from operator import attrgetter

from torch import Tensor

from aimdo_core.spilling.transfers import Transfer
from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.plain_tensors import has_strides

from .room import Departures, StepRoom

LARGEST_PER_MARGIN = 2  # autograd holds a new gradient beside the one that it adds it to
_size_of = attrgetter("size")


def gradient_of(parameter: Tensor | None) -> Tensor | None:
    """If that is an ordinary tensor."""
    gradient = None if parameter is None else parameter.grad
    if type(gradient) is not Tensor or not has_strides(gradient) or gradient.requires_grad:
        return None
    return gradient


class Gradients:
    def __init__(self, room: StepRoom, parameters: Mapping[int, Tensor]) -> None:
        """Parameters are known by their ids."""
        self._parameter = parameters.get
        self._room, self._transfers, self._departures = room, room.transfers, Departures(room)
        self.away: set[int] = set()  # those whose gradients leave between batches
        self._order: list[int] = []  # of the last backward pass
        self._places: dict[int, int] = {}
        self._seen: list[int] = []  # in this one
        self._arriving: dict[int, Transfer] = {}  # by place
        self._fetched_to = 0
        self._batch, self._batches = 0, 0  # of this step so far, and of the last
        # Operators need room too. If weights have had to make it, that much more is left for them.
        self._evicted_when_full: int | None = None
        self._added_margin_bytes = 0
        self.stay = False  # they are too few to be worth moving

    def begin_pass(self, *, any_exist: bool) -> bool:
        """Returns whether weights have given way to gradients that will not stay again."""
        if self._seen:
            self._order, self._seen = self._seen, []
            self._places = {key: place for place, key in enumerate(self._order)}
            self._batch += 1
            if not any_exist:
                self._batch, self._batches = 0, self._batch
                self._departures.give_up()
        before, added_bytes = self._added_margin_bytes, self._more_margin_bytes()
        self._added_margin_bytes, self._evicted_when_full = added_bytes, None
        if self._batches > 1:  # room that weights lose is then lost in every batch
            sizes = (each.nbytes for each in map(self._parameter, self._order) if each is not None)
            self._added_margin_bytes = max(added_bytes, LARGEST_PER_MARGIN * max(sizes, default=0))
        self._forget_arrivals()
        return added_bytes > before and not any_exist

    def _more_margin_bytes(self) -> int:
        room, since = self._room, self._evicted_when_full
        evicted_bytes = 0 if since is None else room.device.info().evicted_bytes - since
        return min(self._added_margin_bytes + evicted_bytes, 2 * room.least_margin_bytes)

    def give_up_transfers(self) -> None:
        self._departures.give_up()
        self._forget_arrivals()

    def _forget_arrivals(self) -> None:
        while self._arriving:
            self._transfers.finish(self._arriving.popitem()[1])
        self._fetched_to = 0

    def have_accumulated(self) -> bool:
        return bool(self._seen)

    def _is_last_batch(self) -> bool:
        return self._batch + 1 == max(self._batches, 1)

    def after_accumulating(self, parameter: Tensor) -> None:
        """The one before it leaves only now, when every hook has seen it."""
        earlier = self._parameter(self._seen[-1]) if self._seen else None
        if not self._seen:
            self._room.forget_estimate()
        self._seen.append(id(parameter))
        if self.stay:
            return
        place = self._places.get(id(parameter))
        if earlier is not None:
            self._consider(earlier)
        if place is None:
            return
        if place + 1 < len(self._order):
            self._fetch_from(place + 1)
        elif self._is_last_batch():
            self._before_step(parameter)
        else:
            self._consider(parameter)

    def _before_step(self, last: Tensor) -> None:
        """They take the room that the pass has left. In RAM, clipping would have them cross the bus
        three more times."""
        room = self._room
        self._departures.finish()
        spare_bytes = room.measure().beside_weights - room.least_margin_bytes
        if spare_bytes < 0:
            self._consider(last)
            self._departures.finish()
        for key in self._order if room.spiller.info().lent_bytes else ():
            gradient = self._gradient_in_ram(key)
            if gradient is not None and gradient.nbytes <= spare_bytes:
                if not (transfer := room.begin(gradient, 1, to_ram=False)):
                    return
                self._finish(key, transfer)
                spare_bytes -= transfer.size

    def finish_departures(self) -> None:
        """The last of a backward pass cross the bus as the next forward pass begins."""
        if self._departures.size:
            self._room.device.wait()  # the program may have used them since, on any stream
            self._departures.finish()

    def _consider(self, parameter: Tensor) -> None:
        if (gradient := gradient_of(parameter)) is None or self._is_in_ram(gradient):
            return
        is_due = id(parameter) in self.away and not self._is_last_batch()
        if not (is_due or self._is_full_with(gradient.nbytes)):
            return
        if transfer := self._room.begin(gradient, 1, to_ram=True):
            self._departures.add(transfer, partial(self._finish, id(parameter)))

    def _is_in_ram(self, gradient: Tensor) -> bool:
        return self._transfers.is_in_ram(gradient.untyped_storage())

    def _gradient_in_ram(self, key: int) -> Tensor | None:
        gradient = gradient_of(self._parameter(key))
        return gradient if gradient is not None and self._is_in_ram(gradient) else None

    def _is_full_with(self, size: int) -> bool:
        room = self._room
        left_bytes = room.left_after(size).beside_weights + self._departures.size
        is_full = left_bytes < room.least_margin_bytes + self._more_margin_bytes()
        if is_full and self._evicted_when_full is None:
            self._evicted_when_full = room.device.info().evicted_bytes
        return is_full

    def _finish(self, key: int, transfer: Transfer) -> None:
        parameter = self._parameter(key)
        if parameter is not None and len(getattr(parameter, internals.HOOK_TABLES[1]) or ()) > 1:
            self._room.device.wait()  # somebody's hook may be reading it on another stream
        self._transfers.finish(transfer, holders=1)

    def _fetch_from(self, place: int) -> None:
        room, arriving = self._room, self._arriving
        while arriving and (first := next(iter(arriving))) < place:  # autograd has passed it by
            self._transfers.finish(arriving.pop(first))
        left_bytes = room.window_bytes - sum(map(_size_of, arriving.values()))
        self._fetched_to = max(self._fetched_to, place)
        while self._fetched_to < len(self._order) and left_bytes > 0:
            gradient = self._gradient_in_ram(self._order[self._fetched_to])
            if gradient is not None and (transfer := room.begin(gradient, 1, to_ram=False)):
                arriving[self._fetched_to], left_bytes = transfer, left_bytes - transfer.size
            self._fetched_to += 1
        if transfer := arriving.pop(place, None):
            self._finish(self._order[place], transfer)
