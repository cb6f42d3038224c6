"""Host memory: control groups, direct reads, and integrated GPUs."""

import ctypes
import mmap
import os
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import aimdo
from aimdo_core.backend.native import WeightSpec
from aimdo_core.memory.file import File

from .rig import GIB, MIB, PAGE, Weights
from .scenario import Without, scenario

V2 = {"root": "", "line": "0::", "limit": "memory.max", "usage": "memory.current", "all": ""}
V1 = {
    "root": "/memory",
    "line": "3:cpu:/other\n4:memory:",
    "limit": "memory.limit_in_bytes",
    "usage": "memory.usage_in_bytes",
    "all": "total_",
}


def confine(rig, version, used, cached=0):
    """The limit is on the parent of our own group, as under systemd and Kubernetes."""
    group = f"/sys/fs/cgroup{version['root']}/outer"
    cache = "".join(
        f"{version['all']}{kind}_file {cached // 2}\n" for kind in ("active", "inactive")
    )
    rig.write_kernel_file("/proc/self/cgroup", f"{version['line']}/outer/inner\n")
    rig.write_kernel_file(f"{group}/inner/{version['limit']}", "max\n")
    rig.write_kernel_file(f"{group}/{version['limit']}", f"{GIB}\n")
    rig.write_kernel_file(f"{group}/{version['usage']}", f"{used}\n")
    rig.write_kernel_file(f"{group}/memory.stat", f"anon 1\n{cache}")


def check_limit_is_obeyed(rig, version):
    confine(rig, version, used=GIB - 8 * MIB)
    assert (rig.device.ram_bytes, rig.device.limits.pinned_limit) == (GIB, GIB // 2)
    weights = Weights(rig)
    assert weights.arrive_intact(3)
    assert weights.locked_bytes == 0
    assert ["RAM is short" in warning for warning in rig.warnings] == [True]

    confine(rig, version, used=GIB - 8 * MIB, cached=200 * MIB)
    time.sleep(0.2)
    assert weights.arrive_intact(2)
    assert weights.locked_bytes > 7 * MIB


@scenario(system="linux")
def test_cgroup_limit_is_obeyed(rig):
    check_limit_is_obeyed(rig, V2)


@scenario(system="linux")
def test_cgroup_v1_limit_is_obeyed(rig):
    check_limit_is_obeyed(rig, V1)


@contextmanager
def on_disk(size):
    """Not in the temporary folder, which may be RAM itself."""
    with tempfile.TemporaryDirectory(
        dir=os.environ["FAKE_DRIVER"], ignore_cleanup_errors=True
    ) as folder:
        path, content = Path(folder, "weights"), os.urandom(size)
        with path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield path, content


@scenario()
def test_weights_with_no_place_in_ram_are_read_directly_in_every_pass(rig):
    """Weights that are never read come first in the layout, and take all the RAM that there is."""
    library, lead, size = rig.library, 1001, MIB + 3
    with on_disk(lead + 4 * size) as (path, content):
        if os.name != "nt":
            with path.open("rb") as written:
                os.posix_fadvise(written.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        starts, file = range(lead, len(content), size), File(library, path)
        hosts = [ctypes.create_string_buffer(content[at:][:size], size) for at in starts]
        weights = Weights(rig, hosts=hosts, vbar=aimdo.VBAR(GIB + PAGE))
        sizes = [GIB] * (rig.device.ram_bytes // GIB + 1) + [GIB >> (at // 2) for at in range(26)]
        specs = [WeightSpec(at, size, GIB, file=file.handle) for at in starts]
        specs += [
            WeightSpec(0, each, at, used_before=True, file=file.handle, on_demand=True)
            for at, each in enumerate(sizes)
        ]
        table = (WeightSpec * len(specs))(*specs)
        weights.table = library.create("weights_create", weights.vbar._handle, table, len(specs))
        assert weights.arrive_intact(3)
        assert library.aimdo_disk_bytes() >= 8 * size
        assert weights.locked_bytes == 0
        assert ["from the disk in every pass" in warning for warning in rig.warnings] == [True]
        library.call("weights_destroy", weights.table)
        del file


def cached_share(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as view:
        pages = ctypes.create_string_buffer(len(view) // mmap.PAGESIZE)
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(view)))
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(view)), pages) == 0
    return sum(page & 1 for page in pages.raw) / len(pages)


@scenario(
    Without("dropping the cache", "transfer/home.c", "engine->device->hardware.integrated", "0"),
    system="linux",
    options=[{"integrated": 1}, {"integrated": 0}],
)
def test_only_an_integrated_gpu_keeps_no_second_copy_of_a_checkpoint(rig):
    with on_disk(8 * MIB) as (path, content):
        hosts = [ctypes.create_string_buffer(content[i * MIB :][:MIB], MIB) for i in range(8)]
        opened = File(rig.library, path)
        resident = Weights(rig, hosts=hosts, file=opened, streaming=False)
        assert resident.arrive_intact()
        assert (cached_share(path) < 0.2) == bool(rig.state.integrated), cached_share(path)
        streamed = Weights(rig, hosts=hosts, file=opened)
        assert streamed.arrive_intact(3)
        assert not (rig.state.integrated and streamed.locked_bytes)
