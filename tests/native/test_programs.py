"""The C programs in the folders beside this, under sanitizers; and that they can fail."""

import functools
import os
import subprocess
from pathlib import Path

import pytest

from drivers.scenario import Without

from .build import Build

pytestmark = [pytest.mark.tooling, pytest.mark.slow]

# ci/coverage sets it. ci/test has the simulator count there too.
COVERAGE = os.getenv("COVERAGE_FOLDER")
COUNTED = ["coverage"] if COVERAGE else []

NO_LOCKING = """#include <inttypes.h>
#include "base/os.h"
#define os_lock(mutex)
#define os_unlock(mutex)"""
OWN_LOCK = "(&(os_mutex){0})"
FENCE = Without("the fence", "device/device.c", "RETRY(code, driver.synchronize());", "code = 0;")
RING_ORDER = Without("the ring's event", "transfer/ring.c", "if (slot->was_read)", "if (0)")
UPLOAD_ORDER = Without(
    "the upload's event", "transfer/home.c", "driver.order_after_event(stream, copy->ready)", "0"
)
EDIT_ORDER = Without(
    "the fence after a change", "transfer/home.c", "transfer_fence(weight->set->transfer)", "0"
)
LOCK = Without("the lock", "residency/fault.c", "#include <inttypes.h>", NO_LOCKING)
SIGNATURE = Without("new signatures", "residency/page.c", "++device->generation", "1")
DETACHING = Without(
    "detaching", "base/linux/detach.c", "os_remap_view(view, (os_file){file}, 0)", "1"
)
UNDOING = Without("undoing", "residency/fault.c", "        drop_pins(pages);\n        note", "note")
REUSE_ORDER = Without(
    "the fence before reuse", "allocator/overflow.c", "aimdo_device_wait(device)", "AIMDO_OK"
)
MOVE_ORDER = Without(
    "the fence before a move", "allocator/moves.c", "aimdo_device_wait(device)", "AIMDO_OK"
)
PAGE_ORDER = Without(
    "the fence between streams", "allocator/tensor_pages.c", " || self->needs_fence", ""
)
BLOCKS = Without("the lock on blocks", "allocator/overflow.c", "(&device->spill.blocks)", OWN_LOCK)
OVERTAKING = Without("the second look", "host/file.c", "done && !file_is_copied(file)", "done")
WRITE_BACK = Without("the write-back", "residency/evict.c", "dirty_write_back_page(vbar, i)", "0")
DOWNLOAD_ORDER = Without(
    "the download's event", "transfer/written.c", "driver.wait_for_event(weight->downloaded)", "0"
)


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    @functools.cache
    def build(flavour):
        counted = flavour == "coverage"
        return Build(flavour, Path(COVERAGE) if counted else tmp_path_factory.mktemp(flavour))

    def launch(flavour, name, *arguments, mutant=None, **environment):
        command = [*build(flavour).program(name, mutant), *map(str, arguments)]
        variables = os.environ | environment | {"TSAN_OPTIONS": "halt_on_error=1"}
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)

    return launch


@pytest.mark.parametrize("flavour", ["thread", "address", *COUNTED])
@pytest.mark.parametrize(
    "arguments",
    [("stress", 1), ("stress", 2, "plain"), ("residency", 1), ("edges",), ("spill", 1)],
    ids=str,
)
def test_holds(launch, flavour, arguments):
    result = launch(flavour, *arguments)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("flavour", ["thread", "address", *COUNTED])
def test_guarded_file_survives_writers(launch, tmp_path, flavour):
    # The thread sanitizer cannot follow a fork that starts threads.
    result = launch(flavour, "writers", tmp_path, *["no forks"] * (flavour == "thread"))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("flavour", ["thread", "address", *COUNTED])
def test_short_ram_is_shared_out(launch, tmp_path, flavour):
    result = launch(flavour, "ram", tmp_path / "file")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("flavour", ["address", *COUNTED])
@pytest.mark.parametrize("backing", ["mapped", "plain"])
def test_written_weights_are_never_lost_or_stale(launch, tmp_path, flavour, backing):
    result = launch(flavour, "ram", tmp_path / "file", backing)
    assert result.returncode == 0, result.stderr


def test_writer_does_not_race_with_a_thread_that_evicts(launch, tmp_path):
    result = launch("thread", "ram", tmp_path / "file", "threads")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("mutant", [WRITE_BACK, DOWNLOAD_ORDER], ids=lambda mutant: mutant.name)
def test_written_weight_fails_without(launch, tmp_path, mutant):
    result = launch("address", "ram", tmp_path / "file", "mapped", mutant=mutant)
    assert "failed: reads_right(" in result.stderr


def test_direct_read_fails_without_a_look_for_writers(launch, tmp_path):
    result = launch("address", "ram", tmp_path / "file", mutant=OVERTAKING)
    assert "failed: memcmp" in result.stderr


def test_guard_fails_without_the_copy(launch, tmp_path):
    result = launch("address", "writers", tmp_path, mutant=DETACHING)
    assert "failed: read_at(file, 0, SIZE) == AIMDO_OK" in result.stderr


def sweep(launch, folder, flavour, kind, how, life):
    """Returns how many calls it made fail."""
    # An event that the driver will not take back is its leak, and not ours.
    (folder / "allowed").write_text("leak:sim_create_event\n" * (kind == "driver"))
    options = f"suppressions={folder / 'allowed'}"
    result = launch(flavour, "sweep", kind, how, life, folder / "file", LSAN_OPTIONS=options)
    assert result.returncode == 0, result.stderr
    return int(result.stdout)


@pytest.mark.parametrize("flavour", ["address", *COUNTED])
@pytest.mark.parametrize("backing", ["mapped", "plain"])
@pytest.mark.parametrize("how", ["once", "lasting"])
@pytest.mark.parametrize(("kind", "fewest"), [("driver", 100), ("host", 8), ("file", 8)])
def test_any_call_may_fail(launch, tmp_path, flavour, kind, fewest, how, backing):
    assert sweep(launch, tmp_path, flavour, kind, how, backing) >= fewest


@pytest.mark.parametrize("flavour", ["address", *COUNTED])
@pytest.mark.parametrize("how", ["once", "lasting"])
@pytest.mark.parametrize(
    ("life", "kind", "fewest"),
    [
        ("spilling", "driver", 30),
        ("spilling", "host", 8),
        ("paging", "driver", 50),
        ("paging", "host", 1),
    ],
)
def test_any_call_may_fail_while_tensors_spill(launch, tmp_path, flavour, life, kind, fewest, how):
    result = launch(flavour, "sweep", kind, how, life, tmp_path / "file")
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) >= fewest


@pytest.mark.parametrize("flavour", ["address", *COUNTED])
@pytest.mark.parametrize("how", ["once", "lasting"])
@pytest.mark.parametrize(("kind", "fewest"), [("driver", 30), ("host", 6), ("file", 6)])
def test_any_call_may_fail_while_weights_are_derived(launch, tmp_path, flavour, kind, fewest, how):
    """With no RAM to spare, so that their stored bytes are read directly."""
    assert sweep(launch, tmp_path, flavour, kind, how, "deriving") >= fewest


@pytest.mark.parametrize("flavour", ["address", *COUNTED])
@pytest.mark.parametrize(
    ("life", "kind", "how", "fewest"),
    [
        ("writing", "driver", "once", 80),
        ("writing", "driver", "lasting", 80),
        ("plain-writing", "driver", "lasting", 80),
        ("writing", "host", "lasting", 8),
        ("writing", "file", "lasting", 4),
    ],
)
def test_any_call_may_fail_while_weights_are_written(
    launch, tmp_path, flavour, life, kind, how, fewest
):
    assert sweep(launch, tmp_path, flavour, kind, how, life) >= fewest


@pytest.mark.parametrize(
    ("mutant", "flavour", "name", "symptom"),
    [
        (FENCE, "address", "residency", "violations == 0"),
        (SIGNATURE, "address", "residency", "== intact"),
        (UNDOING, "address", "residency", "failed: "),
        (FENCE, "address", "stress", "failed: "),
        (SIGNATURE, "address", "stress", "memcmp"),
        (RING_ORDER, "address", "stress", "memcmp"),
        (UPLOAD_ORDER, "address", "stress", "memcmp"),
        (EDIT_ORDER, "address", "stress", "memcmp"),
        (REUSE_ORDER, "address", "spill", "failed: seen == 1"),
        (MOVE_ORDER, "address", "spill", "failed: *(char *)storage[0] == written"),
        (PAGE_ORDER, "address", "spill", "failed: seen == 1"),
        (BLOCKS, "address", "spill", "failed: is_in_ram(during_trim)"),
        (LOCK, "thread", "stress", "data race"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_fails_without(launch, mutant, flavour, name, symptom):
    results = (launch(flavour, name, seed, mutant=mutant) for seed in (1, 2, 3))
    assert any(result.returncode and symptom in result.stderr for result in results)
