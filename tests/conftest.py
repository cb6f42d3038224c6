"""The same tests run on the simulator, and with AIMDO_BACKEND=cuda on a GPU."""

import gc
import os

os.environ.setdefault("AIMDO_BACKEND", "sim")
os.environ["AIMDO_SIM_VRAM"] = "1GiB"
for _name in ("AIMDO_VRAM_LIMIT", "AIMDO_HEADROOM", "AIMDO_PINNED_LIMIT"):
    os.environ.pop(_name, None)

import pytest  # noqa: E402
import torch  # noqa: E402

pytest.register_assert_rewrite("cards", "models")

import aimdo  # noqa: E402
from aimdo_core import errors  # noqa: E402
from cards import open_card  # noqa: E402


def pytest_collection_modifyitems(config, items):
    """Deselects what this back end cannot run, so that no skip can be read as a pass."""
    other = "gpu" if os.environ["AIMDO_BACKEND"] == "sim" else "sim"
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(other)])
    items[:] = [item for item in items if not item.get_closest_marker(other)]
    gc.freeze()  # or every test's collection walks all that the libraries imported


@pytest.fixture
def card():
    """The device. Afterwards, checks that the test left nothing behind and broke no rule."""
    torch.manual_seed(0)
    torch.backends.cudnn.deterministic = True  # or a plain model differs from itself
    errors._said.clear()
    card = open_card()
    yield card
    card.reset()
    gc.collect()
    aimdo.configure(vram_limit=None, headroom=None, pinned_limit=None)
    card.check_clean()
