"""Models in a control group that has no room for their files, by the kernel's own counts."""

import json
import tempfile
from pathlib import Path
from statistics import mean

import pytest
import torch

from support.models import MIB, run_python, save

pytestmark = [pytest.mark.control_group, pytest.mark.slow]

LAYERS, LAYER_BYTES = 96, 8 * MIB
# It lowers its own group's limit once torch is loaded, so that this leaves a known room.
PROGRAM = """
import json, sys, time, torch, aimdo
from pathlib import Path
from benchmarks import control_group
from safetensors.torch import load_file

def read_bytes():
    return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])

def load():
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(96)))
    model.load_state_dict(load_file(sys.argv[1]), assign=True)
    return model

def leave(size):
    group, limit, _ = control_group._own_group()
    taken = int((group / limit).read_text()) - control_group.room_for_files()
    (group / limit).write_text(str(taken + size))

def step():
    before, figures = read_bytes(), aimdo.stats()
    assert model(x).sum().item() == float(sys.argv[2])
    return read_bytes() - before, aimdo.stats().disk_bytes - figures.disk_bytes

torch.set_grad_enabled(False)
aimdo.configure(vram_limit="128MiB")
x, found = torch.ones(2048, dtype=torch.bfloat16), {}
aimdo.offload(torch.nn.Linear(2048, 8).bfloat16())(x)
"""
LARGER = """
leave(560 << 20)
before = read_bytes()
model = aimdo.load(load)
found["load"], found["steps"] = read_bytes() - before, [step() for _ in range(4)]
figures = aimdo.stats()
found["nowhere"] = figures.weight_bytes - figures.resident_bytes - control_group.room_for_files()
print(json.dumps(found))
"""
SQUEEZED = """
leave(640 << 20)
model = aimdo.load(load, compress=True)
found["before"], taken = aimdo.stats().ram_bytes, []
for _ in range(54):  # while the model is idle
    taken.append(bytearray(b"x") * (8 << 20))
    time.sleep(0.06)
found["after"] = aimdo.stats().ram_bytes
step()
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def run_confined():
    from benchmarks import control_group

    generator = torch.Generator().manual_seed(0)
    base = torch.randn(2048, 2048, generator=generator).div(45).bfloat16()
    tensors, x = {}, torch.ones(2048, dtype=torch.bfloat16)
    for index in range(LAYERS):
        weight, bias = base.roll(index, 1), base[index]
        tensors |= {f"{index}.weight": weight, f"{index}.bias": bias}
        x = torch.nn.functional.linear(x, weight, bias)
    # Not the temporary folder, which may be RAM itself.
    with tempfile.TemporaryDirectory(dir=Path(__file__).parents[2], prefix=".scratch-") as folder:
        path = save(tensors, Path(folder, "model.safetensors"))
        tensors.clear()

        def run(text):
            control_group.uncache(folder)
            with control_group.limited_to(4096 * MIB) as under:
                arguments = ("-c", PROGRAM + text, path, str(x.sum().item()))
                result = run_python(*arguments, under=under, PYTHONPATH=Path(__file__).parents[2])
            assert result.returncode == 0, result.stderr
            return json.loads(result.stdout), result.stderr

        yield run


def test_step_reads_only_what_fits_nowhere_and_the_start_reads_nothing_twice(run_confined):
    found, said = run_confined(LARGER)
    (first, _), *later = found["steps"]
    assert found["load"] < 4 * MIB
    assert first < 1.05 * LAYERS * LAYER_BYTES
    assert found["nowhere"] > 128 * MIB
    # The means, since a prefetch for the next step may fall on either side of its start.
    read_bytes, counted_bytes = map(mean, zip(*later, strict=True))
    assert found["nowhere"] / 2 < read_bytes < found["nowhere"] + 64 * MIB
    assert counted_bytes == pytest.approx(read_bytes, rel=0.1)
    assert said.count("read from the disk in every pass") == 1


def test_packed_weights_give_way_to_the_program_and_nothing_is_killed(run_confined):
    found, _ = run_confined(SQUEEZED)
    assert found["before"] > 300 * MIB > 150 * MIB > found["after"]
