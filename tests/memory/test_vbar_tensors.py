"""Tensors that outlive their VBAR's memory."""

import aimdo
from support.models import MIB
from support.outliving import assert_cut_off


def test_closing_frees_everything_and_a_kept_view_does_not_crash(card):
    with aimdo.VBAR("8MiB") as vbar:
        assert vbar.fault(MIB, 2 * MIB) is not None
        view = vbar.tensor(MIB, 2 * MIB).fill_(1)[512:].view(2, -1)
    assert aimdo.stats().vram_bytes == 0
    vbar.close()
    with aimdo.VBAR("8MiB") as successor, successor.pinned(0, 8 * MIB):  # may get its addresses
        successor.tensor(0, 8 * MIB).fill_(7)
        assert_cut_off(view, 1)
        assert (successor.tensor(0, 8 * MIB) == 7).all()
