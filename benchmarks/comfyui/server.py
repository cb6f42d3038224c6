"""Starts a real ComfyUI, on aimdo or on comfy-aimdo, and samples random-weight Flux models."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import torch
from safetensors.torch import save_file

ALLOCATORS = {"cudaMallocAsync": ["--cuda-malloc"], "native": ["--disable-cuda-malloc"]}
# Each is a model and whether it has the LoRA: plain twice, adapted, and two models in turn.
TURNS = [("a", False), ("a", False), ("a", True), ("b", False), ("a", False), ("b", False)]
POOL_ELEMENTS = 1 << 27
TIMEOUT_SECONDS = 240


def flux_layers(width, doubles, singles):
    """The output and input size of each linear layer, and the prefixes of the attention norms."""
    layers = {"img_in": (width, 64), "txt_in": (width, 4096), "final_layer.linear": (64, width)}
    layers["final_layer.adaLN_modulation.1"], norms = (2 * width, width), []
    for name, size in {"time_in": 256, "guidance_in": 256, "vector_in": 768}.items():
        layers |= {f"{name}.in_layer": (width, size), f"{name}.out_layer": (width, width)}
    double = {
        "mod.lin": (6, 1),
        "attn.qkv": (3, 1),
        "attn.proj": (1, 1),
        "mlp.0": (4, 1),
        "mlp.2": (1, 4),
    }
    single = {"modulation.lin": (3, 1), "linear1": (7, 1), "linear2": (1, 5)}
    blocks = [
        (f"double_blocks.{i}.{side}_", double, "attn.")
        for i in range(doubles)
        for side in ("img", "txt")
    ]
    for prefix, parts, attention in blocks + [
        (f"single_blocks.{i}.", single, "") for i in range(singles)
    ]:
        layers |= {
            prefix + name: (rows * width, columns * width)
            for name, (rows, columns) in parts.items()
        }
        norms += [f"{prefix}{attention}norm.{kind}_norm" for kind in ("query", "key")]
    return layers, norms


def write_models(folder, *shape):
    """Two checkpoints and a LoRA, where a ComfyUI with that base folder looks for them."""
    layers, norms = flux_layers(*shape)
    pool = (
        torch.randn(POOL_ELEMENTS, generator=torch.Generator().manual_seed(0)) * 0.02
    ).bfloat16()
    starts = iter(range(0, POOL_ELEMENTS, 1009))

    def draw(*shape):
        return pool[next(starts) :][: torch.Size(shape).numel()].view(shape).clone()

    def save(tensors, name):
        (folder / "models" / name).parent.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "models" / f"{name}.safetensors")

    for model in "ab":
        tensors = {f"{norm}.scale": 1 + draw(128) for norm in norms}
        for name, size in layers.items():
            tensors |= {f"{name}.weight": draw(*size), f"{name}.bias": draw(size[0])}
        save(tensors, f"diffusion_models/{model}")
    lora = {}
    for name, (rows, columns) in layers.items():
        if name.endswith(("qkv", "linear1")):
            lora[f"diffusion_model.{name}.lora_up.weight"] = draw(rows, 16)
            lora[f"diffusion_model.{name}.lora_down.weight"] = draw(16, columns)
    save(lora, "loras/lora")
    (folder / "custom_nodes").mkdir()
    shutil.copy(Path(__file__).with_name("node.py"), folder / "custom_nodes")


class Server:
    def __init__(self, tree, folder, *arguments, ours):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        own = folder / f"server{self.port}"
        own.mkdir()
        self.log_path, self.turns = own / "log", 0
        command = [
            sys.executable,
            *(["-m", "aimdo_comfyui"] if ours else []),
            Path(tree, "main.py"),
        ]
        command += ["--port", str(self.port), "--base-directory", folder, "--disable-api-nodes"]
        command += ["--front-end-root", own, "--user-directory", own, "--temp-directory", own]
        command += ["--database-url", f"sqlite:///{own / 'db'}", "--bf16-unet", *arguments]
        environment = {k: v for k, v in os.environ.items() if k != "PYTORCH_CUDA_ALLOC_CONF"}
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def _wait_for(self, look):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not (found := look()):
            assert self.process.poll() is None, self.log
            assert time.monotonic() < deadline, self.log
            time.sleep(0.2)
        return found

    def _ask(self, path, body=None):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(
            f"http://127.0.0.1:{self.port}/{path}", body and json.dumps(body).encode()
        ) as reply:
            return json.load(reply)

    def _run(self, **nodes):
        self._wait_for(lambda: "To see the GUI" in self.log)
        graph = {
            name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in nodes.items()
        }
        asked_at = time.time()
        job = self._ask("prompt", {"prompt": graph})["prompt_id"]
        outcome = self._wait_for(lambda: self._ask(f"history/{job}"))[job]
        assert outcome["status"]["status_str"] == "success", self.log
        return outcome["outputs"]["out"]["result"][0], asked_at

    def sample(self, model, adapted, side, steps):
        self.turns += 1  # so that ComfyUI's cache does not answer
        nodes = {
            model: ("UNETLoader", {"unet_name": f"{model}.safetensors", "weight_dtype": "default"})
        }
        if adapted:
            lora = {"model": [model, 0], "lora_name": "lora.safetensors", "strength_model": 1.0}
            nodes["lora"] = ("LoraLoaderModelOnly", lora)
        inputs = {"model": [list(nodes)[-1], 0], "turn": self.turns, "side": side, "steps": steps}
        result, asked_at = self._run(**nodes, out=("Measure", inputs))
        return result | {"times": [at - asked_at for at in result["times"]]}

    def hit_microseconds(self):
        return self._run(out=("MeasureHit", {}))[0]
