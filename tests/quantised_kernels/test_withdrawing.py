"""Where the kernels cannot run."""

import pytest

from support.models import run_python

pytestmark = [pytest.mark.tooling, pytest.mark.slow]

NO_GPU = {"TRITON_INTERPRET": None, "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
SCRIPT = """if True:
    import sys, aimdo_kernels
    assert "torch" not in sys.modules
    import comfy_kitchen
    if sys.argv[1:]:
        sys.modules["triton"] = None
    print(aimdo_kernels.install(), aimdo_kernels.install())
    print(comfy_kitchen.list_backends()["aimdo"]["unavailable_reason"])
    aimdo_kernels.adaln
"""


def test_with_no_gpu_it_says_so_once():
    result = run_python("-c", SCRIPT, **NO_GPU)
    assert (result.returncode, result.stdout) == (0, "False False\ntorch finds no GPU\n")
    assert result.stderr.count("not in use, because torch finds no GPU") == 1


def test_with_no_triton_it_says_what_to_install():
    result = run_python("-c", SCRIPT, "no triton", TRITON_INTERPRET="1")
    assert result.stdout.startswith("False False\nTriton is not installed"), result.stderr
    assert "BackendError: adaln needs torch and Triton" in result.stderr


def test_launchers_switch_installs_them_once_the_add_ons_are_loaded(tmp_path):
    (tmp_path / "server.py").write_text(
        "class PromptServer:\n def add_routes(self): print('routes')"
    )
    (tmp_path / "main.py").write_text("import server\nserver.PromptServer().add_routes()")
    result = run_python("-m", "aimdo_comfyui", "--kernels", tmp_path / "main.py", **NO_GPU)
    assert result.stdout == "routes\n"
    assert "its kernels are not in use, because torch finds no GPU" in result.stderr


def test_real_failures_of_triton_are_served_by_comfy_kitchen(tmp_path):
    script = """if True:
        import aimdo_kernels, comfy_kitchen, torch
        from aimdo_kernels import _support
        from aimdo_kernels._check.checking import difference, reference_for
        from quantised_kernels.calls import draw_call
        from quantised_kernels.pretending import pretend

        def check(name, **call):
            for _ in range(2):
                result = comfy_kitchen.registry.get_implementation(name, kwargs=call)(**call)
                assert difference(name, result, reference_for(name)(**call)) == 0

        driver, _support.probe = pretend("sm_61"), lambda gpus: None
        assert aimdo_kernels.install()
        check("quantize_int8_tensorwise", x=torch.randn(9))  # Pascal lacks its atomic operation
        driver = pretend("sm_86")
        driver.utils.get_device_properties.return_value = {"max_shared_mem": 0}
        check("quantize_int8_rowwise", x=torch.randn(2, 4096))
        driver.launcher_cls.side_effect = RuntimeError("Failed to find C compiler")
        check("apply_rope1", **draw_call("apply_rope1", 0, "cpu"))
    """
    result = run_python("-c", script, TRITON_CACHE_DIR=str(tmp_path), **NO_GPU)
    assert result.returncode == 0, result.stderr[-3000:]
    warnings = [line for line in result.stderr.splitlines() if line.startswith("aimdo: ")]
    causes = ["absmax for sm_61 (PTXASError", "(OutOfResources", "Failed to find C compiler"]
    assert all(cause in line for cause, line in zip(causes, warnings, strict=True)), warnings


@pytest.mark.parametrize(
    ("version", "target", "reason"),
    [
        ("3.3.1", "sm_75", "Triton 3.3.1 is too old: install the one for your torch, 3.4 or later"),
        ("3.6.0", "sm_107", "Triton 3.6.0 would end the process on sm_107: install a later one"),
    ],
)
def test_triton_that_is_too_old_or_would_abort_is_never_tried(version, target, reason):
    script = f"""if True:
        import aimdo, aimdo._cli, aimdo_kernels, torch, triton
        from aimdo._doctor import survey
        from aimdo_core.device.registry import open_device
        from aimdo_core.experts import choosing, reference
        from aimdo_core.packing import unpacking
        from aimdo_core.torch_compat import triton_support
        from quantised_kernels.pretending import pretend

        driver, triton.__version__ = pretend("{target}"), "{version}"
        triton_support.target_name = survey._words = lambda _: "{target}"
        assert not aimdo_kernels.install()
        codes, _ = aimdo_kernels.quantize_int8_tensorwise(torch.tensor([-254.0, 10.0]))
        assert codes.tolist() == [-127, 5]
        aimdo._cli.main(["doctor"])
        device = open_device(aimdo.backend(), None)
        device.runtime.pick_kernel = lambda triton, reference: triton
        assert unpacking.unpacker_for(device) is None
        assert type(choosing.kernels_for(device)) is reference.Kernels
        assert not driver.get_current_target.called
    """
    result = run_python("-c", script, **NO_GPU)
    assert result.returncode == 0, result.stderr[-3000:]
    assert f"none are offered: {reason}" in result.stdout
    assert f"Warning: {reason}" in result.stdout
    said = [line for line in result.stderr.splitlines() if reason in line]
    users = ["not in use", "next back end", "stream unpacked", "routed experts"]
    assert all(user in line for user, line in zip(users, said, strict=True)), said


def test_self_test_of_the_expert_cache_compiles_all_of_its_kernels():
    """So none is left to fail later: each has one build, as test_tritons.py checks."""
    script = """if True:
        import aimdo
        from aimdo_core.device.registry import open_device
        from unittest.mock import Mock
        from aimdo_core.experts import choosing, kernels, reference
        device, tried = open_device(aimdo.backend(), None), set()
        ours, spy = kernels.Kernels(device), Mock(wraps=reference.Kernels(device))
        spy.device, spy.table_device = device, ours.table_device
        spy.check_indices = True
        choosing.check(spy)
        kernels.Launcher.__call__ = lambda self, *args: tried.add(self)
        for name, args, _ in spy.method_calls:
            getattr(ours, name)(*args)
        assert tried == {each for each in vars(ours).values() if type(each) is kernels.Launcher}
    """
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr[-3000:]
