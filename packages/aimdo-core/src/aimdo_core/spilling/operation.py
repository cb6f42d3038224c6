"""Runs one operator while VRAM is short. It is right wherever its operands are, so all that is done
here only makes it faster."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from aimdo_core.torch_compat import internals
from aimdo_core.torch_compat.arguments import map_tensors, tensors_in
from aimdo_core.torch_compat.plain_tensors import bytes_of, other_holders, tensor_like
from aimdo_core.torch_compat.storage_layout import address_of

from .cutting import Cut, Cuttable, cuttable
from .forecast import GUESSED_GROWTH, Need, describe
from .moves import Move
from .operators import Kind, Reading, reads_across, step_name, work_of
from .room import SEGMENT_STEP_BYTES, Room
from .tracking import MIN_BYTES, Tracked


class Operation:
    """`plan` and `finish` need the spiller's lock, and `run` comes between them without it."""

    def __init__(self, room: Room, kind: Kind, args: Any, kwargs: dict[str, Any]) -> None:
        self._room, self._kind, self._args, self._kwargs = room, kind, args, kwargs
        self._tensors = tensors_in((args, kwargs), Tensor)
        self._tracked = {id(t): each for t in self._tensors if (each := room.tracker.track(t))}
        self.arguments = list(dict.fromkeys(self._tracked.values()))
        read = self._tensors[: kind.read_count]
        self._tracked = {id(t): self._tracked[id(t)] for t in read if id(t) in self._tracked}
        self.operands = list(dict.fromkeys(self._tracked.values()))
        self._copies: dict[Tracked, torch.UntypedStorage] = {}
        self._moves: list[Move] = []
        self._fenced_at = 0
        self._need: Need | None = None
        self._had_room = False
        self._cuttable: Cuttable | None = None
        self._cut: Cut | None = None
        self._result_in_ram: torch.UntypedStorage | None = None  # of a cut
        if kind.reading is not Reading.NOT_AT_ALL:
            self._call = describe(kind.name, args, kwargs)
            self._need = room.forecast.need_of(self._call)
        if kind.allocated_bytes:
            self._need = Need((kind.allocated_bytes,) * (kind.allocated_bytes >= MIN_BYTES))

    # ---- Before ----

    def plan(self) -> None:
        kind, room = self._kind, self._room
        if kind.reading is Reading.NOT_AT_ALL or self._only_aliases():
            return
        if not (self.arguments or self._is_expected_to_allocate()):
            return
        room.forecast.begin_step(step_name(kind, self._tensors))
        guess = () if kind.writes else (GUESSED_GROWTH * self._call.largest_bytes,)
        need = self._need or Need(guess)
        wanted = [each for each in self.operands if each.in_ram and self._is_wanted_in_vram(each)]
        wanted.reverse()  # attention reads its queries once, and its keys and values often
        for place, tracked in enumerate(self.operands):
            if tracked.in_ram:
                room.forecast.note_late_return(tracked, place)
        sizes = [*(each.size for each in wanted), *need.results, need.temporary_bytes]
        self._had_room = room.make([size for size in sizes if size], self.operands)
        spare_bytes = room.spare_bytes()
        if wanted and sum(each.size for each in wanted) > spare_bytes:
            self._plan_cut()
        if not self._cut:
            self._fetch(wanted)
        for place, tracked in enumerate(self.operands):
            room.forecast.note_use(tracked, place)
        spare_bytes -= sum(sizes)
        spare_bytes -= self._begin_moves(spare_bytes)
        read = (each for each in self.operands if each.in_ram and not kind.writes)
        read_bytes = sum(min(self._viewed_bytes(each), each.size) for each in read)
        leaving_bytes = sum(move.tracked.size for move in self._moves if move.to_ram)
        room.forecast.note_step(
            work_of(kind, self._tensors), read_bytes, spare_bytes, leaving_bytes
        )

    def _plan_cut(self) -> None:
        """The pieces need VRAM more than the result does, which is only written once."""
        room = self._room
        self._cuttable = cuttable(self._kind.name, self._args, self._kwargs)
        self._cut = cut = room.cuts.get(self._cuttable.signature) if self._cuttable else None
        if cut and not room.make([cut.piece_bytes, cut.result_bytes], self.operands):
            self._result_in_ram = room.try_allocating(cut.result_bytes, in_ram=True)

    def _is_expected_to_allocate(self) -> bool:
        return self._need is not None and bool(self._need.results or self._need.temporary_bytes)

    def _only_aliases(self) -> bool:
        """As `to` does if nothing changes."""
        is_free = self._need is not None and not self._is_expected_to_allocate()
        return is_free and self._kind.reading is Reading.ONCE and not self._kind.writes

    def _is_wanted_in_vram(self, tracked: Tracked) -> bool:
        """What is written in place stays, so only a cache's new rows cross the bus."""
        reading = self._kind.reading
        if reading is Reading.UNKNOWN:
            return tracked.may_move(is_operand=True)
        if self._kind.writes or not self._may_substitute():
            return False
        read_bytes = self._viewed_bytes(tracked)
        if reading is Reading.ONCE:
            view, largest = self._views_of(tracked)[0], max(self._tensors, key=Tensor.numel)
            if not reads_across(self._kind, view, largest):
                repeats = largest.numel() // max(view.numel(), 1)
                return read_bytes * repeats > 2 * tracked.size  # it is broadcast, or expanded
        return reading is Reading.OFTEN or 2 * read_bytes >= tracked.size

    def _views_of(self, tracked: Tracked) -> list[Tensor]:
        return [each for each in self._tensors if self._tracked.get(id(each)) is tracked]

    def _viewed_bytes(self, tracked: Tracked) -> int:
        return sum(each.numel() * each.element_size() for each in self._views_of(tracked))

    def _may_substitute(self) -> bool:
        is_recorded = torch.is_grad_enabled() and any(each.requires_grad for each in self._tensors)
        is_seen = internals.dispatch_mode_count() or internals.forward_ad_is_on()
        return not (is_recorded or is_seen)

    def _fetch(self, wanted: list[Tracked]) -> None:
        """torch's own operators get a copy for the moment. It need not be written back, and the
        operand itself cannot move: an extension that has its address may be the caller."""
        room = self._room
        if self._kind.reading is Reading.UNKNOWN:
            room.bring_back(
                [each for each in wanted if room.spare_bytes() >= each.size], self.operands
            )
            return
        for tracked in wanted:
            if room.spare_bytes() < tracked.size:
                continue
            if (copy := room.try_allocating(tracked.size, in_ram=False)) is not None:
                self._copies[tracked] = copy
                room.mover.moved_bytes += tracked.size

    def _begin_moves(self, spare_bytes: int) -> int:
        """Those that this operator can hide. Returns the VRAM that they take."""
        room, forecast = self._room, self._room.forecast
        is_plain = all(type(each) in (Tensor, nn.Parameter) for each in self._tensors)
        if self._kind.reading is Reading.UNKNOWN or not is_plain or internals.dispatch_mode_count():
            return 0  # it could write to anything
        leaving, returning, taken_bytes = [], [], 0
        for tracked in sorted(room.tracker, key=lambda each: each.last_use):
            if tracked in self.arguments:
                continue
            if (
                not tracked.in_ram
                and forecast.should_leave(tracked, spare_bytes)
                and tracked.may_move()
            ):
                leaving.append(tracked)
            elif (
                tracked.in_ram
                and forecast.should_return(tracked, spare_bytes - taken_bytes)
                and tracked.may_move()
            ):
                returning.append(tracked)
                size = room.rounded(tracked.size)
                forecast.note_return(size)
                taken_bytes += size
        if returning:
            room.make([each.size for each in returning], self.arguments)
        self._moves = room.prepare(leaving, to_ram=True) + room.prepare(returning, to_ram=False)
        if self._moves:
            self._fenced_at = room.mover.fence()
        return taken_bytes

    # ---- During ----

    def run(self, call: Callable[..., Any]) -> Any:
        cuttable, room = self._cuttable, self._room
        if cuttable and self._cut:
            return cuttable.run(call, self._cut, self._result_in_ram)
        result = self._run_whole(call)
        if cuttable and cuttable.signature not in room.cuts and cuttable.is_telling(result):
            self._copies = {}
            room.empty_cache()
            room.cuts[cuttable.signature] = cuttable.tried(call, result, room.piece_bytes())
        return result

    def _run_whole(self, call: Callable[..., Any]) -> Any:
        if self._copies:
            self._fill_copies()
            args, kwargs = map_tensors(self._substitute, (self._args, self._kwargs))
            result = call(*args, **kwargs)
            del args, kwargs
            if not any(map(self._views_a_copy, tensors_in(result, Tensor))):
                return result
            # It only made a view, which must be of the operand itself.
        return call(*self._args, **self._kwargs)

    def _fill_copies(self) -> None:
        """After the fence, so that other tensors leave meanwhile."""
        for tracked, copy in self._copies.items():
            bytes_of(copy).copy_(bytes_of(self._views_of(tracked)[0].untyped_storage()))

    def _views_a_copy(self, output: Tensor) -> bool:
        if not internals.has_storage(output):  # a sparse one may keep what it was made of
            return any(map(other_holders, self._copies.values()))
        return address_of(output.untyped_storage()) in map(address_of, self._copies.values())

    def _substitute(self, tensor: Tensor) -> Tensor:
        tracked = self._tracked.get(id(tensor))
        copy = self._copies.get(tracked) if tracked else None
        return tensor if copy is None else tensor_like(tensor, copy)

    # ---- After ----

    def finish(self, result: Any, overflowed_bytes: int) -> list[Tracked]:
        """Returns what it made."""
        room = self._room
        if self._moves:
            room.note_moved(room.mover.commit(self._moves, self._fenced_at, []))
        for tracked, copy in self._copies.items():
            room.note_freed(address_of(copy), tracked.size, in_ram=False)
        self._moves, self._copies, self._result_in_ram = [], {}, None
        if self._cuttable:
            room.empty_cache()  # of its pieces
        outputs = (room.tracker.track(each, is_new=True) for each in tensors_in(result, Tensor))
        made = [each for each in dict.fromkeys(outputs) if each and each not in self.arguments]
        if self._kind.reading is Reading.NOT_AT_ALL:
            return made
        for place, tracked in enumerate(made):
            room.forecast.note_use(tracked, -1 - place)
        if made or self.arguments or overflowed_bytes:
            temporary_bytes = self._temporary_bytes(made, overflowed_bytes)
            room.forecast.note_need(self._call, [each.size for each in made], temporary_bytes)
        elif self._is_expected_to_allocate():  # as a token's product is like its prompt's
            room.forecast.note_needless(self._call)
        return made

    def _temporary_bytes(self, made: list[Tracked], overflowed_bytes: int) -> int:
        """Only an overflow shows them."""
        need = self._need or Need()
        if self._cuttable:
            return need.temporary_bytes
        if need.is_known and self._had_room:
            return need.temporary_bytes + overflowed_bytes
        in_ram = sum(each.size for each in made if each.in_ram)
        unexplained = overflowed_bytes - in_ram - len(made) * SEGMENT_STEP_BYTES
        return max(need.temporary_bytes, unexplained)
