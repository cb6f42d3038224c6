"""Compiles what each call would launch, for GPUs that are not here, and prints what came of it.

Usage: python -m quantised_kernels.compiling TARGET,... SIZE,... [PRODUCT ...]
A size is a model's, or a seed for an odd call. Given products, it compiles only their main kernel.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest.mock import MagicMock

import torch
import triton

from aimdo_kernels import _ops, _support
from aimdo_kernels._check import cases
from aimdo_kernels._runtime import calls, targets

from .calls import draw_call

MATRIX_CODE = re.compile(r"\b(v_wmma\w+|v_dot\w+|wgmma\.mma_async\S+|mma\.sync\S+)")
LEFT_OPERAND = re.compile(r"x(\d+)x\w+, #ttg\.dot_op<\{opIdx = 0, parent = #mma\d*, kWidth = (\d+)")


def spilled_bytes(built):
    if "amdgcn" in built.asm:
        return int(re.search(r"; ScratchSize: (\d+)", built.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(built.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def overruns_an_operand(built):
    """On NVIDIA four threads share a row. Triton can give each too many, and the sums are wrong."""
    rows = LEFT_OPERAND.findall(built.asm["ttgir"]) if "ptx" in built.asm else []
    return any(4 * int(each_has) > int(length) for length, each_has in rows)


def describe(built):
    code = built.asm["amdgcn" if "amdgcn" in built.asm else "ptx"]
    return {
        "kernel": built.name,
        "matrix_code": sorted(set(MATRIX_CODE.findall(code))),
        "spilled_bytes": spilled_bytes(built),
        "overruns_an_operand": overruns_an_operand(built),
        "shared_bytes": built.metadata.shared,
        "fuses_or_approximates": bool(re.search(r"div\.(full|approx)|fma\.rn\.f", code)),
    }


def cases_of(name, size):
    if size.isdigit():
        return [cases.Case(name, name, draw_call(name, size, torch.device("cpu")))]
    return cases.cases_of(name, cases.SIZES[size], torch.device("cpu"))


def main(gpus, sizes, *names):
    driver, launched = MagicMock(), []
    triton.runtime.driver.set_active(driver)

    def compile_only(kernel, grid):
        if names and kernel.__name__ != "gemm":
            return MagicMock()
        return lambda *args, **kwargs: launched.append(kernel.warmup(*args, grid=grid, **kwargs))

    triton.JITFunction.__getitem__ = compile_only
    calls.DEVICE_TYPE, torch.cuda.current_device = "cpu", int
    # Only their shapes matter.
    cases._Values.floats = lambda self, *shape, dtype=cases.BF16: torch.empty(shape, dtype=dtype)
    cases._Values.codes = lambda self, *shape, dtype=torch.int8: torch.empty(shape, dtype=dtype)
    for size in sizes.split(","):
        for name in names or calls.plans:
            for case in cases_of(name, size):
                for index, target in enumerate(map(targets.Target, gpus.split(","))):
                    if name not in _ops.operations_on([target]):
                        continue
                    driver.get_current_target.return_value = _support.triton_target(target)
                    driver.get_current_device.return_value = index
                    targets.target_of = lambda device, target=target: target
                    calls.plans[name](**case.arguments)()
                    while launched:
                        about = {"target": target.name, "size": size, "case": case.label}
                        print(json.dumps(about | describe(launched.pop(0))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
