"""Packing on a GPU has each source upload itself. With CPU tensors it does not, so this does."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import aimdo
from aimdo_core.memory.file import File
from aimdo_core.sources.extent import Extent
from aimdo_core.sources.ram import Ram
from support.models import MIB, Runner


@pytest.mark.timeout(60, method="thread")
@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("kind", ["ram", "file"])
def test_sources_upload_themselves_from_several_threads(card, tmp_path, kind, staged):
    values = torch.randint(256, (4, MIB), dtype=torch.uint8)
    (tmp_path / "file").write_bytes(values.numpy().tobytes())
    file, run = File(card.library, tmp_path / "file"), Runner(card) if staged else None

    def upload(row):
        source = Ram(values[row].clone()) if kind == "ram" else Extent(file, "", row * MIB, MIB)
        source.upload(card.context, vbar.address + row * MIB)
        card.context.wait()

    with aimdo.VBAR(4 * MIB) as vbar, vbar.pinned(0, 4 * MIB), ThreadPoolExecutor(4) as pool:
        list(pool.map(upload, range(4)))
        assert torch.equal(vbar.tensor(0, 4 * MIB).cpu(), values.flatten())
    assert not run or run.step()
