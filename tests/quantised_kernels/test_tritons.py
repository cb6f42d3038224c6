"""Every kernel, with each Triton that ci/test-tritons has put in the folder TRITONS."""

import json
import os
from pathlib import Path

import pytest

from support.models import run_python

from .test_code import SHARED_KIB

pytestmark = pytest.mark.tooling

VERSIONS = os.environ["TRITON_VERSIONS"].split()
TARGETS = os.environ["TRITON_TARGETS"].split()
PAIRS = [(version, target) for version in VERSIONS for target in TARGETS]
UNSUPPORTED = [pair for pair in PAIRS if pair[0].startswith("3.9.") and pair[1] == "gfx1030"]
SUPPORTED = [pair for pair in PAIRS if pair not in UNSUPPORTED]
KERNELS = {
    *("modulate", "gemm", "unpack", "from_blocks", "rope", "quantise", "dequantise"),
    *("to_fp8", "from_fp8", "to_fp8_stochastic", "absmax", "to_int8"),
}


@pytest.fixture
def run(version, tmp_path):
    folder = Path(os.environ["TRITONS"], version)
    assert (folder / f"triton-{version}.dist-info").is_dir()

    def run(*arguments):
        cold = {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_INTERPRET": None}
        result = run_python(*arguments, PYTHONPATH=folder, **cold)
        assert result.returncode == 0, result.stderr[-3000:]
        return result

    return run


@pytest.mark.parametrize(("version", "target"), SUPPORTED)
def test_every_operation_compiles_and_fits(run, target):
    lines = run("-m", "quantised_kernels.compiling", target, os.environ["TRITON_SIZES"]).stdout
    kernels = [json.loads(line) for line in lines.splitlines()]
    products = {"gemm", "unpack"} if target == "sm_75" else set()
    assert {each["kernel"] for each in kernels} == KERNELS - products
    most = SHARED_KIB.get(target, 64) << 10
    assert [k for k in kernels if k["overruns_an_operand"] or k["shared_bytes"] > most] == []


LAUNCHES = """if True:
    import sys, aimdo, aimdo_kernels, torch
    from aimdo_core.device.registry import open_device
    from aimdo_core.experts import kernels
    from aimdo_core.packing import format, kernel
    from quantised_kernels.pretending import check_the_second_launch, pretend

    driver = pretend(sys.argv[1])
    shape, where, bound = format.Shape(blocks=1, base=16, size=7000), (16, 1 << 41), []

    def unpack():
        bound[0](*where, 77)() if bound else bound.append(kernel.launcher(shape, *where)(shape))

    def check_one_build_serves_all_values(function):
        signature = driver.launcher_cls.call_args.args[0].signature
        kinds = ["constexpr" if p.is_constexpr else p.annotation_type for p in function.params]
        assert list(signature.values()) == kinds, signature
        assert not any(driver.launcher_cls.call_args.args[0].attrs.values())

    check_the_second_launch(driver, unpack)
    check_one_build_serves_all_values(kernel.unpack_blocks)
    for each in vars(kernels.Kernels(open_device(aimdo.backend(), None))).values():
        if isinstance(each, kernels.Launcher):
            count = len(each.kernel.params) - len(each.constants)
            values = [1, 16] * count  # which Triton would make constants of, or take as aligned
            check_the_second_launch(driver, lambda: each(3, 2, 77, *values[:count]))
            check_one_build_serves_all_values(each.kernel)
    x, freqs = torch.ones(1, 2, 3, 8), torch.ones(1, 1, 3, 4, 2, 2)
    check_the_second_launch(driver, lambda: aimdo_kernels.apply_rope1_(x, freqs))
    print(*(call.args[1].name for call in driver.launcher_cls.call_args_list))
"""


@pytest.mark.parametrize(("version", "target"), SUPPORTED)
def test_cores_kernels_compile_and_direct_launches_pass_what_tritons_own_do(run, target):
    assert (
        run("-c", LAUNCHES, target).stdout
        == "unpack_blocks plan plan plan gather guess unpack rope\n"
    )


@pytest.mark.parametrize(("version", "target"), UNSUPPORTED)
def test_target_that_triton_has_dropped_is_served_by_eager(run, target):
    script = f"""if True:
        import aimdo_kernels, comfy_kitchen, torch
        from quantised_kernels.pretending import pretend
        pretend("{target}")
        print(aimdo_kernels.quantize_int8_rowwise(torch.tensor([-254.0, 10.0]))[0].tolist())
    """
    result = run("-c", script)
    assert result.stdout == "[-127, 5]\n"
    assert result.stderr.count("so the next back end serves") == 1
