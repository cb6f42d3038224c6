"""What a checkpoint costs in RAM, measured in processes of their own."""

import json
import math

import pytest

from support.models import MIB, run_python, save, stack, write_safetensors

pytestmark = [pytest.mark.no_fake_driver, pytest.mark.slow_without_gpu]

RANK = """
import json, os, sys, torch, aimdo
from pathlib import Path
from support.models import stack

torch.distributed.init_process_group("gloo")
aimdo.configure(vram_limit="8MiB")
model = aimdo.offload(stack(48).to("meta"), checkpoint=sys.argv[1])
with torch.no_grad():
    for _ in range(4):
        output = model(torch.ones(512, device=model[0].weight.device))
torch.distributed.barrier()
memory, ours = {"Pss:": 0, "Rss:": 0, "Anonymous:": 0}, False
for line in Path("/proc/self/smaps").read_text().splitlines():
    field, value, *_ = line.split()
    if not field.endswith(":"):
        ours = line.endswith(sys.argv[1])
    elif ours and field in memory:
        memory[field] += int(value) * 1024
torch.distributed.barrier()
Path(sys.argv[1] + os.environ["RANK"]).write_text(json.dumps([memory, output.tolist()]))
"""

CONFINED = """
import resource, sys, torch, aimdo
from pathlib import Path

aimdo.configure(vram_limit="32MiB", pinned_limit="32MiB")
with torch.device("meta"):
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(256)))
with torch.no_grad():
    warm = aimdo.offload(torch.nn.Linear(1024, 1024))
    x = warm(torch.ones(1024, device=warm.weight.device))
    del warm
    status = Path("/proc/self/status").read_text().split()
    allowed = int(status[status.index("VmData:") + 1]) * 1024 + (384 << 20)
    resource.setrlimit(resource.RLIMIT_DATA, (allowed, allowed))
    aimdo.offload(model, checkpoint=sys.argv[1])
    print([model(x).abs().sum().item() for _ in range(2)], len(model.state_dict()))
try:
    bytearray(1 << 30)
except MemoryError:
    print("confined")
"""


def test_two_ranks_under_torchrun_share_one_host_copy(tmp_path):
    path = save(stack(48).state_dict(), tmp_path / "model.safetensors")
    script = tmp_path / "rank.py"
    script.write_text(RANK)
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    result = run_python(*launch, "--nproc-per-node", "2", script, path, GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stderr
    ranks = [json.loads(path.with_name(path.name + rank).read_text()) for rank in "01"]
    assert ranks[0][1] == ranks[1][1]
    for memory, _ in ranks:
        assert memory["Rss:"] >= 40 * MIB
        assert memory["Anonymous:"] == 0
        assert math.isclose(memory["Pss:"], memory["Rss:"] / 2, rel_tol=0.1)


def test_model_larger_than_the_memory_allowed_runs(tmp_path):
    size = 4 * MIB
    header = {
        f"{i}.weight": {
            "dtype": "F32",
            "shape": [1024, 1024],
            "data_offsets": [i * size, (i + 1) * size],
        }
        for i in range(256)
    }
    path = write_safetensors(tmp_path / "sparse.safetensors", header)
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + 256 * size)
    result = run_python("-c", CONFINED, path)
    assert result.stdout == "[0.0, 0.0] 256\nconfined\n", result.stderr
