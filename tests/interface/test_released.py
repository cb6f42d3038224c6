"""What has been released is still there. This uses public names only, as a user's program would."""

import dataclasses
import importlib
import json
import re
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

import aimdo
import aimdo_comfyui
from support.models import run_python

from . import breaks, released

pytestmark = pytest.mark.tooling

MIB = 1 << 20
# The changelog has the upgrade step for each.
INTENDED_BREAKS = ["offload: compress has lost its default of False"]


def test_functions():
    assert list(breaks.in_members(aimdo, released.AIMDO)) == INTENDED_BREAKS
    assert set(re.findall(r"(?m)^ *([^\W_]\w*)", released.AIMDO)) <= set(aimdo.__all__)


def test_vbar():
    with aimdo.VBAR("4MiB") as vbar:
        assert list(breaks.in_members(vbar, released.VBAR)) == []


def test_backend():
    values = {name: getattr(aimdo.backend(), name) for name in released.BACKEND}
    assert list(breaks.in_data(values, released.BACKEND)) == []
    assert (values["name"], values["version"]) == ("sim", aimdo.__version__)


def test_stats_is_a_frozen_dataclass():
    figures = aimdo.stats()
    assert list(breaks.in_data(dataclasses.asdict(figures), released.STATS)) == []
    with pytest.raises(dataclasses.FrozenInstanceError):
        figures.weight_bytes = 1


def descendants(kind):
    return [each for child in kind.__subclasses__() for each in (child, *descendants(child))]


@pytest.mark.parametrize("name", released.ERRORS)
def test_error_keeps_its_built_in_bases(name):
    (error,) = {each for each in descendants(aimdo.AimdoError) if each.__name__ == name}
    assert [base for base in released.ERRORS[name] if not issubclass(error, base)] == []


def test_stats_and_the_errors_are_exported():
    assert {"Stats", *released.ERRORS} <= set(aimdo.__all__)
    assert type(aimdo.stats()) is aimdo.Stats
    assert {getattr(aimdo, name) for name in released.ERRORS} <= {*descendants(aimdo.AimdoError)}


# ---- The command line and the variables ----


@pytest.mark.parametrize("command", released.FLAGS)
def test_flags(command, capsys):
    (script,) = metadata.distribution("aimdo").entry_points.select(name="aimdo")
    with pytest.raises(SystemExit, match="0"):
        script.load()([*command.split(), "--help"])
    usage = capsys.readouterr().out
    assert [flag for flag in released.FLAGS[command] if f"[{flag}]" not in usage] == []


def test_doctor_s_json_and_the_variables_that_show_in_it():
    variables = {"AIMDO_SIM_VRAM": "512MiB", "AIMDO_HEADROOM": "5MiB", "AIMDO_SETTLE_MS": "0.5"}
    found = json.loads(run_python("-m", "aimdo", "doctor", "--json", **variables).stdout)
    assert list(breaks.in_data(found, released.DOCTOR)) == []
    (device,) = found["devices"]
    assert {check["name"] for check in device["checks"]} >= released.DOCTOR_CHECKS
    assert {plugin["status"] for plugin in found["plugins"]} <= {"chosen", "unused", "rejected"}
    assert found["environment"].items() >= variables.items()
    assert (device["total_bytes"], device["headroom_bytes"]) == (512 * MIB, 5 * MIB)
    assert device["settle_ms"] == 0.5


@pytest.mark.parametrize("name", ["cuda", "rocm", "sim", "none"])
def test_variable_chooses_the_backend(name):
    script = "import sys, aimdo; print(aimdo.backend().name, 'torch' in sys.modules)"
    result = run_python("-c", script, AIMDO_BACKEND=name)
    if name == "none":
        assert "BackendError" in result.stderr
    else:
        assert result.stdout == f"{name} False\n", result.stderr


def test_variables_limit_memory_and_turn_virtual_memory_off():
    script = """if True:
        import aimdo, torch
        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(32)))
        aimdo.offload(model)
        for _ in range(3):
            model(torch.ones(512))
        print(0 < aimdo.stats().vram_bytes <= 16 << 20, aimdo.stats().pinned_host_bytes)
        aimdo.restore(model)
        print(aimdo.VBAR("4MiB").fault(0, 1))
    """
    limits = {"AIMDO_VRAM_LIMIT": "16MiB", "AIMDO_PINNED_LIMIT": "0"}
    result = run_python("-c", script, AIMDO_VIRTUAL_MEMORY="0", **limits)
    assert result.stdout == "True 0\nNone\n", result.stderr


# ---- ComfyUI ----


def comfy(module):
    aimdo_comfyui.install()
    importlib.import_module(f"comfy_aimdo.{module}")
    return getattr(importlib.import_module("comfy_aimdo"), module)


def test_install_and_the_launcher(tmp_path):
    assert list(breaks.in_members(aimdo_comfyui, released.AIMDO_COMFYUI)) == []
    script = "import sys, comfy_aimdo.control as c; print(__name__, c.init(), *sys.argv[1:])"
    (tmp_path / "main.py").write_text(script)
    result = run_python("-m", "aimdo_comfyui", tmp_path / "main.py", "--listen")
    assert result.stdout == "__main__ True --listen\n", result.stderr


@pytest.mark.parametrize("module", released.COMFY_AIMDO)
def test_comfy_aimdo_module(module):
    assert list(breaks.in_members(comfy(module), released.COMFY_AIMDO[module])) == []


@pytest.fixture
def control(card):
    control = comfy("control")
    assert control.init()
    assert control.init_device(0)
    yield control
    control.deinit()


@pytest.mark.parametrize("name", released.COMFY_AIMDO_OBJECTS)
def test_comfy_aimdo_object(name, control):
    stream = SimpleNamespace(device=torch.device("cpu", 0), cuda_stream=0)
    made = {
        "lib": lambda: control.lib,
        "HostBuffer": lambda: comfy("host_buffer").HostBuffer(0),
        "MallocGraph": lambda: control.record(stream),
        "ModelMMAP": lambda: comfy("model_mmap").ModelMMAP(__file__),
        "ModelVBAR": lambda: comfy("model_vbar").ModelVBAR(32 * MIB, 0),
        "VRAMBuffer": lambda: comfy("vram_buffer").VRAMBuffer(MIB, 0),
    }[name]()
    found = list(breaks.in_members(made, released.COMFY_AIMDO_OBJECTS[name]))
    if name == "MallocGraph":
        made.abort()
    assert found == []


# ---- The checker ----


@pytest.mark.parametrize(
    ("arguments", "compatible"),
    [
        ("a, b=1, *, c=False", True),
        ("a, b=1, new=0, *, c=False, newer=0", True),
        ("a=0, b=1, c=False, **more", True),
        ("a, *, c=False", False),
        ("a, b=1", False),
        ("b, a=1, *, c=False", False),
        ("renamed, b=1, *, c=False", False),
        ("a, new=0, b=1, *, c=False", False),
        ("a, /, b=1, *, c=False", False),
        ("a, *, b=1, c=False", False),
        ("a, b, *, c=False", False),
        ("a, b=2, *, c=False", False),
        ("a, b=1, *, c=0", False),
        ("a, b=1, *, c=False, new", False),
    ],
)
def test_checker_accepts_only_added_arguments(arguments, compatible):
    owner = SimpleNamespace(f=eval(f"lambda {arguments}: 0"), added=0)
    assert (not list(breaks.in_members(owner, "f(a, b=1, *, c=False)"))) == compatible


def test_checker_misses_no_member_and_no_key():
    found = breaks.in_members(SimpleNamespace(f=0), "f()\n gone")
    assert list(found) == ["f cannot be called", "gone is gone"]
    shape = {"a": int, "b": [{"c": str}], "d": [int]}
    assert list(breaks.in_data({"a": 1, "b": [{"c": "", "new": 0}], "d": [1]}, shape)) == []
    found = breaks.in_data({"a": "1", "b": [{"c": ""}, {}], "d": []}, shape)
    assert list(found) == ["/a is '1'", "/b/c is gone", "/d is empty"]
