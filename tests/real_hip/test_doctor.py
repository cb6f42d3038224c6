"""`aimdo doctor`, with a CPU torch for its kernels."""

import contextlib
import io
import json

from aimdo._cli import main

from .scenario import scenario

# The CPU reads device memory directly, so each copy has to be over when its call returns.
CPU_COMPUTES = {"STAND_IN_CPU_VISIBLE": "1", "HIP_LAUNCH_BLOCKING": "1", "AMD_SERIALIZE_COPY": "3"}


@scenario(**CPU_COMPUTES)
def test_doctor_finds_nothing_wrong(rig):
    import torch  # noqa: F401 (it has to be loaded before the device is opened)

    assert rig.device.virtual_memory
    before = rig.used_bytes
    with contextlib.redirect_stdout(io.StringIO()) as output:
        code = main(["doctor", "--json"])
    report = json.loads(output.getvalue())
    assert (code, report["problems"], report["warnings"]) == (0, [], []), report
    assert report["runtime"].startswith("HIP {}.{}.".format(*rig.hip.release))
    (device,) = report["devices"]
    assert (device["architecture"], device["generation"]) == ("gfx1201", "RDNA 4")
    passed = [check["name"] for check in device["checks"] if check["ok"]]
    assert passed == ["eviction", "writes", "hooks", "streaming"]
    assert rig.used_bytes - before == rig.device.info().held_bytes
