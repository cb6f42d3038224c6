"""What `compress` chooses among. None of it changes a result."""

from aimdo_core.base.errors import warn_once

from .forms import fits_unpacked, make_way_for, streams
from .model import Model
from .packing_trials import PackWhenItPays
from .repacker import Repacker

TOO_LITTLE_ROOM = (
    "there is too little RAM or VRAM to pack all the weights, so some stay as they are"
)


class NeverPack(Repacker):
    compress = False

    def begin(self) -> None:
        self.make_addressable()


class PackWhileShort(Repacker):
    """Packs all that it can, at once, while the model would not fit as it is."""

    compress = True

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._may_pack_more = True

    def begin(self) -> None:
        if self._may_pack_more and not fits_unpacked(self._model):
            self._pack_all()

    def note_edit(self) -> None:
        super().note_edit()
        self._may_pack_more = True

    def _choose_form(self) -> None:
        model = self._model
        if not model.activity.starts:
            self.begin()
        if not streams(model):
            if self._would_fit_raw():
                self.store_all_raw()
        elif not self._may_pack_more:
            self._patience.start_again()
        elif self._patience.has_run_out(sum(p.stored_bytes + p.saved_bytes for p in model.pools())):
            self._pack_all()

    def _pack_all(self) -> None:
        model, wanted = self._model, self._candidates()
        segments = wanted and self._with_room_in_ram(wanted)
        self._may_pack_more = len(segments) < len(wanted)
        if self._may_pack_more:
            warn_once(TOO_LITTLE_ROOM)
        if not segments:
            return
        make_way_for(model, segments)
        if not self._pack(segments):
            warn_once(TOO_LITTLE_ROOM)
        make_way_for(model, segments)
        model.device.runtime.empty_cache()
        model.device.replan()


_POLICIES = {policy.compress: policy for policy in (PackWhenItPays, PackWhileShort, NeverPack)}


def choose_packing(model: Model, compress: bool | None) -> None:
    """None leaves an earlier choice as it is."""
    with model.lock:
        is_kept = compress is None or compress is model.packing.compress
        if not (is_kept and isinstance(model.packing, Repacker)):
            model.packing = _POLICIES[compress](model)
        model.packing.note_edit()
        model.packing.begin()
