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
