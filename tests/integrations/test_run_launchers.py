"""`aimdo run` on a server and on two ranks, which share one device, against the same without it.

The programs ask for the GPU in ways that plain libraries take for the CPU where there is no GPU.
"""

import json
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress

import pytest
import torch

from support.commands import AIMDO_RUN, environment, start
from zoo import flux_pipeline

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SERVE = [sys.executable, "-m", "transformers.cli.transformers", "serve"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]


def said(log):
    return sorted(re.findall(r"aimdo: (.*offloaded.*)", log))


def has_streamed(report):
    return bool(re.search(r"[\d.]+ MiB streamed", report.read_text("utf-8")))


def ask(server, port):
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    body = {"model": MODEL, "messages": chat, "max_tokens": 8, "temperature": 0}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while server.poll() is None:
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            break
        time.sleep(0.2)
    with direct.open(request) as answer:
        return json.load(answer)["choices"][0]["message"]["content"]


def serve(log, *under):
    """Its answer, and its status after SIGTERM."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*under, *SERVE, MODEL, "--host", "127.0.0.1", "--port", str(port)]
    variables = environment(HF_HUB_DISABLE_UPDATE_CHECK="1")
    with log.open("w") as file, subprocess.Popen(command, stderr=file, env=variables) as server:
        try:
            answer = ask(server, port)
        finally:
            server.send_signal(signal.SIGTERM)
        return answer, server.wait(60)


@pytest.mark.hub
def test_server_answers_as_the_plain_one_and_writes_its_report_when_stopped(tmp_path):
    log, report = tmp_path / "log", tmp_path / "report.html"
    expected = serve(log)
    assert "Paris" in expected[0]
    assert serve(log, *AIMDO_RUN, "--vram-limit=160MiB", "--report", report) == expected
    (line,) = said(log.read_text())
    assert line.startswith("offloaded LlamaForCausalLM (25")
    assert list(tmp_path.glob("*.html")) == [report]
    assert has_streamed(report)


RANK = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
device = "cuda:0" if torch.cuda.is_available() or "AIMDO_RUN" in os.environ else "cpu"
torch.manual_seed(0)
torch.use_deterministic_algorithms(True, warn_only=True)
{}
torch.save(result, f"{{sys.argv[1]}}/{{dist.get_rank()}}")
dist.destroy_process_group()
"""

LORA = """
import peft, transformers
base = transformers.AutoModelForCausalLM.from_pretrained(
    sys.argv[2], device_map={"": device}, attn_implementation="eager"
)
model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
trained = [each for each in model.parameters() if each.requires_grad]
wrapped = torch.nn.parallel.DistributedDataParallel(model.to(device).train())
optimiser = torch.optim.AdamW(trained)
for step in range(2):
    tokens = torch.tensor([[504, 3575, 282 + step, 4649 + dist.get_rank()]], device=base.device)
    wrapped(tokens, labels=tokens).loss.backward()
    optimiser.step(), optimiser.zero_grad()
result = torch.cat([each.detach().flatten() for each in trained])
assert all(each.any() for each in trained)
"""

CONTEXT_PARALLEL = """
import diffusers
torch.accelerator.device_count = lambda: 1  # diffusers divides by it
model = diffusers.FluxTransformer2DModel.from_pretrained(sys.argv[2]).to(device)
model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=2))
shapes = {"hidden_states": (1, 16, 16), "encoder_hidden_states": (1, 8, 256), "timestep": (1,)}
shapes |= {"pooled_projections": (1, 256), "img_ids": (16, 3), "txt_ids": (8, 3)}
inputs, lengths = {name: torch.rand(shape).to(model.device) for name, shape in shapes.items()}, []
model.proj_out.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
with torch.no_grad():
    result = torch.cat([model(**inputs, return_dict=False)[0] for _ in range(3)])
assert lengths == [8] * 3, lengths
"""


def check_ranks(folder, body, model, limit):
    (script := folder / "rank.py").write_text(RANK.format(body))
    results = []
    for under in ([], [*AIMDO_RUN, f"--vram-limit={limit}", "--report", folder / "report.html"]):
        command = [*under, *TORCHRUN, "--local-addr", "127.0.0.1", script, folder, model]
        done = start(*command, GLOO_SOCKET_IFNAME="lo")
        assert done.returncode == 0, done.stderr
        results += [torch.load(folder / rank) for rank in "01"]
    assert all(torch.equal(each, results[0]) for each in results)
    assert [line.rpartition(" on ")[2] for line in said(done.stderr)] == ["rank 0", "rank 1"]
    reports = sorted(folder.glob("*.html"))
    assert [each.name for each in reports] == ["report.rank0.html", "report.rank1.html"]
    assert all(map(has_streamed, reports))


@pytest.mark.hub
def test_ranks_train_the_plain_adapter(tmp_path):
    check_ranks(tmp_path, LORA, MODEL, "160MiB")


@pytest.mark.sim  # on a GPU, diffusers' exchanges need NCCL, and so a GPU for each rank
def test_ranks_share_a_sequence_with_the_plain_result(tmp_path):
    flux_pipeline().transformer.save_pretrained(tmp_path / "model")
    check_ranks(tmp_path, CONTEXT_PARALLEL, tmp_path / "model", "8MiB")
