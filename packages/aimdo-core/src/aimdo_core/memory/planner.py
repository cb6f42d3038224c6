"""Fixed addresses for the stream-ordered allocations of a loop. native/aimdo.h has the rules."""

from aimdo_core.backend.native import PlannerInfo
from aimdo_core.base import background
from aimdo_core.device.device import Device


class Planner:
    def __init__(self, device: Device, stream: int) -> None:
        background.catch_up()  # one that was dropped in the middle of a pass still has its thread
        self.device, self.stream = device, stream
        self._library = library = device.library
        self._handle = handle = library.create("planner_create", device.handle, stream)
        # This fails, and is tried again, for as long as any of its allocations lives.
        background.after_collection(self, lambda: library.call("planner_destroy", handle))
        self._numbers: dict[object, int] = {None: 0}

    def enter(self, name: object = None) -> None:
        """With no name, begins a pass."""
        number = self._numbers.setdefault(name, len(self._numbers))
        self._library.call("planner_enter", self._handle, number)

    def leave(self) -> bool:
        """Whether the scope departed from every sequence known for it."""
        return bool(self._library.call("planner_leave", self._handle))

    def set_paused(self, paused: bool) -> None:
        self._library.call("planner_set_paused", self._handle, paused)

    def follow(self, stream: int) -> None:
        self._library.call("planner_follow", self._handle, stream)
        self.stream = stream

    def abort(self) -> None:
        self._library.aimdo_planner_abort(self._handle)

    def info(self) -> PlannerInfo:
        return self._library.describe(PlannerInfo, "planner_describe", self._handle)
