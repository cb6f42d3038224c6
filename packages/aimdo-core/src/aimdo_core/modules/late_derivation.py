"""A derived weight whose function is known only at its first use, and changes now and then."""

from collections.abc import Callable

from aimdo_core.base.interrupts import Result
from aimdo_core.device.device import lock
from aimdo_core.sources.derived import Derived
from aimdo_core.tensor.offloaded import OffloadedTensor
from aimdo_core.weights.leasing import run_leased


class LateDerivation:
    """Between `await_function` and `note_first_use`, only a lease may derive it."""

    def __init__(self, tensor: OffloadedTensor) -> None:
        self.tensor, self._weight = tensor, tensor._weight
        self._is_packable = self._weight.segment.packable

    @property
    def can_change(self) -> bool:
        """Not if it is narrowed: once that is measured, its result may be kept at any time."""
        source = self._weight.source
        is_on_file = isinstance(source, Derived) and not source.takes_ram
        return is_on_file and source.size >= source.stored_bytes

    def await_function(self) -> None:
        """Unlike a new weight, it stays page-locked and measured."""
        with lock:
            self._allow_deriving_ahead(allowed=False)
            if slot := self._weight.segment.slot:
                self._weight.model.device.library.call("weight_derive_anew", slot.handle)

    def while_leased(self, use: Callable[[], Result]) -> Result:
        model, segment = self._weight.model, self._weight.segment
        model.segments.any_unmeasured |= not segment.work  # which only operators measure
        return run_leased([self._weight], lambda _: use())

    def note_first_use(self) -> None:
        self._allow_deriving_ahead(allowed=True)

    def _allow_deriving_ahead(self, *, allowed: bool) -> None:
        """The engine does that to pack a weight, or to spare a graph the work."""
        segment = self._weight.segment
        segment.packable = allowed and self._is_packable
        if isinstance(segment.source, Derived):
            segment.source.can_be_captured = not allowed
