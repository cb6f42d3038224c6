"""The same tests run on the simulator, on a fake driver (see fake_driver/), and on a GPU."""

import functools
import gc
import os
import sys

os.environ.setdefault("AIMDO_BACKEND", "sim")
os.environ["AIMDO_SIM_VRAM"] = "1GiB"
for _name in ("VRAM_LIMIT", "HEADROOM", "PINNED_LIMIT", "RAM_LIMIT", "SETTLE_MS", "SPILL"):
    os.environ.pop(f"AIMDO_{_name}", None)

import pytest  # noqa: E402

pytest.register_assert_rewrite("support")

import aimdo  # noqa: E402
from aimdo_core.base import errors  # noqa: E402
from support import SIM_COUNTS_TENSORS  # noqa: E402

BACKEND, HAS_FAKE_DRIVER = os.environ["AIMDO_BACKEND"], bool(os.getenv("FAKE_DRIVER"))
MANY_MODULES = 50
MACHINE = (BACKEND, "windows" if os.name == "nt" else "linux")
AVAILABLE = {
    "sim": BACKEND == "sim" or HAS_FAKE_DRIVER,
    "gpu": BACKEND != "sim" and not HAS_FAKE_DRIVER,
    "spills": not HAS_FAKE_DRIVER and (BACKEND != "sim" or SIM_COUNTS_TENSORS),
    "fake_driver": HAS_FAKE_DRIVER,
    "no_fake_driver": not HAS_FAKE_DRIVER,
    "real_hip": bool(os.getenv("REAL_HIP")),
    "toolchains": bool(os.getenv("TOOLS")),
    "comfyui": bool(os.getenv("COMFYUI_TREE")),
    "kernels": bool(os.getenv("TRITON_INTERPRET")) or (BACKEND != "sim" and not HAS_FAKE_DRIVER),
    "graph_trees": "cudaMallocAsync" not in os.getenv("PYTORCH_CUDA_ALLOC_CONF", ""),
    "tooling": BACKEND == "sim",
    "control_group": BACKEND == "sim" and os.access("/sys/fs/cgroup", os.W_OK),
}


def can_run(item):
    return all(
        AVAILABLE.get(marker.name, True) and MACHINE in marker.kwargs.get("machines", [MACHINE])
        for marker in item.iter_markers()
    )


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """On a GPU, many tests need the card to themselves."""
    return 0 if AVAILABLE["gpu"] else min(4, os.cpu_count())


def pytest_collection_modifyitems(config, items):
    """Deselects what this back end cannot run, so that no skip can be read as a pass."""
    config.hook.pytest_deselected(items=[item for item in items if not can_run(item)])
    items[:] = filter(can_run, items)
    for item in items:
        if item.get_closest_marker("slow_without_gpu") and not AVAILABLE["gpu"]:
            item.add_marker("slow")
    gc.freeze()  # or every test's collection walks all that the libraries imported


@pytest.fixture
def weight_form(request, card, monkeypatch):
    """Packs weights of any type, however little they shrink. So the same models and limits serve:
    half of a float32 is noise, and it stays about as large."""
    if getattr(request, "param", "raw") == "raw":
        return "raw"
    import torch

    from aimdo_core.engine import packing_policy
    from aimdo_core.packing import format, packer

    monkeypatch.setattr(format, "DTYPES", {*format.DTYPES, torch.float32, torch.int8, torch.uint8})
    monkeypatch.setattr(packer, "MOST_PACKED_SHARE", 1.25)
    monkeypatch.setattr(packing_policy, "fits_unpacked", lambda model: False)
    monkeypatch.setattr(aimdo, "offload", functools.partial(aimdo.offload, compress=True))
    return "packed"


def pytest_generate_tests(metafunc):
    if "weight_form" in metafunc.fixturenames and not HAS_FAKE_DRIVER:
        metafunc.parametrize("weight_form", ["raw", "packed"], indirect=True)
    if HAS_FAKE_DRIVER and metafunc.definition.get_closest_marker("allocates"):
        metafunc.parametrize("card", ["native", "async", "expandable"], indirect=True)


@pytest.fixture
def card(request):
    """The device. Afterwards, checks that the test left nothing behind and broke no rule."""
    import torch

    from support.cards import open_card

    # Not torch.manual_seed, which formats the whole stack: under Wine that takes seconds.
    torch.default_generator.manual_seed(0)
    if AVAILABLE["gpu"]:
        torch.cuda.manual_seed(0)
    torch.backends.cudnn.deterministic = True  # or a plain model differs from itself
    errors._said.clear()
    card, module_count = open_card(), len(sys.modules)
    # Either outlasts the test that began it, and would send this one's allocations to RAM.
    card.library.aimdo_spill_watch_thread(False)
    card.library.aimdo_threads_stop_lingering()
    if HAS_FAKE_DRIVER:
        card.use_allocator(getattr(request, "param", "native"))
    yield card
    card.reset()
    aimdo.stats()  # or the poll may be freeing a model, and hold what that refers to, as we collect
    gc.collect()
    aimdo.configure(vram_limit=None, headroom=None, pinned_limit=None, ram_limit=None, spill=None)
    card.check_clean()
    if len(sys.modules) > module_count + MANY_MODULES:
        gc.freeze()  # as after collection, for what libraries import on first use


@pytest.fixture
def large_units(card):
    card.unit = card.large_unit


@pytest.fixture
def no_gradients():
    import torch

    with torch.no_grad():
        yield


@pytest.fixture
def no_cpu_repacking(monkeypatch):
    """On some CPUs bitsandbytes repacks its weights in the first pass, as it does on no GPU."""
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)


@pytest.fixture
def untimed_kernels(monkeypatch):
    """On a GPU the compiler picks some by timing, so that a plain model differs from itself."""
    if AVAILABLE["gpu"]:
        monkeypatch.setattr("torch._inductor.config.deterministic", True)
