"""The planner for loop allocations."""

import contextlib
from collections.abc import Iterator
from typing import Any

from aimdo_comfyui import _session
from aimdo_comfyui._session import Failure, failing_plainly
from aimdo_core.base.errors import AimdoError
from aimdo_core.memory.planner import Planner


class MallocGraph:
    def __init__(self, stream: Any, assert_graph_breaks: bool) -> None:
        self._planner = Planner(_session.device(stream.device.index), stream.cuda_stream)
        self._breaks_fail = assert_graph_breaks
        # For each open scope, the name by which `iterate` opened it, if it did.
        self._iterating: list[str | None] = []

    def _check(self) -> None:
        if self._breaks_fail and self._planner.info().break_count:
            raise Failure(
                "aimdo memory compile error: a scope's allocations differ from those recorded. "
                "Abort this graph, or record without assert_graph_breaks."
            )

    @failing_plainly
    def push(self, name: str | None = None) -> None:
        self._check()
        self._planner.enter(name)
        self._iterating.append(None)
        self._check()

    @failing_plainly
    def pop(self) -> bool:
        self._check()
        broke = self._planner.leave()
        self._iterating.pop()
        self._check()
        return broke

    def iterate(self, name: str | None = None) -> bool:
        self._check()
        ends_a_turn = len(self._iterating) > 1 and name in (None, self._iterating[-1])
        broke = ends_a_turn and self.pop()
        if name is not None:
            self.push(name)
            self._iterating[-1] = name
        return broke

    @failing_plainly
    def _set_paused(self, paused: bool, sync: bool) -> None:
        self._planner.set_paused(paused)
        if sync:
            self._planner.device.waive_fences(paused)
        self._check()

    def pause(self, sync: bool = False) -> None:
        self._set_paused(True, sync)

    def resume(self, sync: bool = False) -> None:
        self._set_paused(False, sync)

    @contextlib.contextmanager
    def use_stream(self, stream: Any) -> Iterator[None]:
        previous, follow = self._planner.stream, failing_plainly(self._planner.follow)
        follow(stream.cuda_stream)
        try:
            yield
        except BaseException:
            with contextlib.suppress(AimdoError):
                follow(previous)
            raise
        follow(previous)

    def abort(self) -> None:
        self._planner.abort()
        self._planner.device.waive_fences(False)
        self._iterating.clear()
        self._breaks_fail = False

    @property
    def peak_used(self) -> int:
        return int(self._planner.info().peak_bytes)

    @property
    def virtual_bytes(self) -> int:
        return int(self._planner.info().spanned_bytes)

    @property
    def physical_bytes(self) -> int:
        return int(self._planner.info().held_bytes)

    @property
    def rogue_count(self) -> int:
        return int(self._planner.info().outliving_count)


@failing_plainly
def record(stream: Any, assert_graph_breaks: bool = False) -> MallocGraph:
    graph = MallocGraph(stream, assert_graph_breaks)
    graph.push()
    return graph
