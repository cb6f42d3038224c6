"""Taking comfy-aimdo's place, in processes of their own."""

import pytest

from support.models import run_python

pytestmark = pytest.mark.tooling

START_UP = """
import sys
import neighbour
import comfy_aimdo.control as control
assert control.init(simple_vram_headroom=None, nvml_pressure=True)
import comfy_aimdo.host_buffer, comfy_aimdo.malloc_graph, comfy_aimdo.model_mmap
import comfy_aimdo.model_vbar, comfy_aimdo.storage, comfy_aimdo.vram_buffer
assert "torch" not in sys.modules and control.detect_vendor() in (None, "cuda", "rocm")
buffer = comfy_aimdo.host_buffer.HostBuffer(0, 1 << 20, 1 << 30)
buffer.extend(1 << 22, register=False)
mapping = comfy_aimdo.model_mmap.ModelMMAP(__file__)
buffer.read_file_slice(mapping.get_file_handle(), 0, 10)
attached = control.init_devices((index, 0) for index in [0])
if attached:  # and all of it is still alive at exit
    vbar = comfy_aimdo.model_vbar.ModelVBAR(1 << 30, 0, pageout_callback=print)
    vbar.fault(vbar.base_addr, 1)
print(__name__, attached, *sys.argv[1:])
sys.exit(7)
"""


@pytest.fixture
def reference(tmp_path):
    """A stand-in for an installed comfy-aimdo."""
    (tmp_path / "site/comfy_aimdo").mkdir(parents=True)
    (tmp_path / "site/comfy_aimdo/__init__.py").touch()
    (tmp_path / "site/comfy_aimdo/control.py").write_text("raise SystemExit('the reference')")
    return tmp_path / "site"


@pytest.fixture
def main(tmp_path):
    (tmp_path / "neighbour.py").touch()
    (tmp_path / "main.py").write_text(START_UP)
    return tmp_path / "main.py"


def test_launcher_runs_a_script_as_python_would_whatever_is_installed(main, reference):
    result = run_python("-m", "aimdo_comfyui", main, "--port", "1", "-h", PYTHONPATH=reference)
    assert (result.returncode, result.stdout, result.stderr) == (
        7,
        "__main__ True --port 1 -h\n",
        "",
    )


def test_with_no_gpu_init_works_and_attaching_says_why_it_does_not(main):
    result = run_python(
        "-m",
        "aimdo_comfyui",
        main,
        AIMDO_BACKEND=None,
        CUDA_VISIBLE_DEVICES="",
        HIP_VISIBLE_DEVICES="",
    )
    assert (result.returncode, result.stdout) == (7, "__main__ False\n"), result.stderr
    assert "not active: torch finds no GPU" in result.stderr


def test_init_without_a_plugin_is_false_and_logged():
    script = """if True:
        import logging, aimdo_comfyui
        logging.basicConfig(level=logging.INFO)
        aimdo_comfyui.install(), aimdo_comfyui.install()
        from comfy_aimdo import control
        print(control.init(), control.lib, control.init_device(0))
    """
    result = run_python("-c", script, AIMDO_BACKEND="none")
    assert result.stdout == "False None False\n"
    assert "INFO:aimdo:aimdo is not active: AIMDO_BACKEND is none" in result.stderr


def test_install_after_the_reference_was_imported_is_refused(reference):
    script = "import comfy_aimdo, aimdo_comfyui; aimdo_comfyui.install()"
    assert "has been imported already" in run_python("-c", script, PYTHONPATH=reference).stderr


@pytest.mark.parametrize("arguments", [[], ["--port", "1"], ["absent.py"]])
def test_launcher_explains_its_use(arguments):
    result = run_python("-m", "aimdo_comfyui", *arguments)
    assert result.returncode == 1
    assert "usage: python -m aimdo_comfyui" in result.stderr


ALREADY_IMPORTED = """
import runpy, sys
import comfy_aimdo.control
comfy_aimdo.control.devctxs += map(int, sys.argv[2:])
runpy.run_path(sys.argv[1])
import comfy_aimdo.model_vbar
print(comfy_aimdo.control.init_devices([0]), comfy_aimdo.model_vbar.vbars_analyze())
"""


def test_added_folder_takes_over_until_comfy_aimdo_has_a_gpu(tmp_path, reference):
    control = "lib, devctxs = 1, []\ndef deinit(): print('ended')"
    (reference / "comfy_aimdo/control.py").write_text(control)
    nodes = tmp_path / "custom_nodes"
    nodes.mkdir()
    script = nodes / "aimdo/prestartup_script.py"
    for choice, switches in {None: [], False: ["--no-compress"], True: ["--compress"]}.items():
        assert not run_python("-m", "aimdo_comfyui", *switches, "--add-to", nodes).returncode
        assert f"compress={choice}, engine=True" in script.read_text()
    result = run_python("-c", ALREADY_IMPORTED, script, PYTHONPATH=reference)
    assert result.stdout == "ended\nTrue 0\n", result.stderr
    late = run_python("-c", ALREADY_IMPORTED, script, "1", PYTHONPATH=reference)
    assert "has been imported already" in late.stderr


def test_folder_is_added_only_to_custom_nodes_and_over_nobody_elses(tmp_path):
    theirs = tmp_path / "custom_nodes/aimdo/__init__.py"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("theirs")
    for folder, cause in ((tmp_path, "is not ComfyUI's"), (theirs.parents[1], "something else")):
        assert cause in run_python("-m", "aimdo_comfyui", "--add-to", folder).stderr
    assert theirs.read_text() == "theirs"
