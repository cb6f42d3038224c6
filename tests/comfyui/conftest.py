import gc
import logging
import os

import pytest

# They import what only ComfyUI's requirements install.
collect_ignore = [] if os.getenv("COMFYUI_TREE") else ["test_real_comfyui.py", "test_workflows.py"]


@pytest.fixture
def machine(card):
    """The device, attached as ComfyUI attaches it."""
    from comfy_aimdo import control

    from .machine import MIB, CudaMachine, SimMachine

    machine = (SimMachine if hasattr(card, "controls") else CudaMachine)(card)
    assert control.init(simple_vram_headroom=256 * MIB) is True
    assert control.init_devices((index, 0) for index in [machine.index]) is True
    yield machine
    card.reset()
    gc.collect()
    control.deinit()
    machine.reset()
    logging.getLogger("aimdo").setLevel(logging.NOTSET)
