"""Starts a real ComfyUI, on aimdo or on comfy-aimdo, and drives it through its HTTP API."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

ALLOCATORS = {"cudaMallocAsync": ["--cuda-malloc"], "native": ["--disable-cuda-malloc"]}
# Each is a model and whether it has the LoRA: plain twice, adapted, and two models in turn.
TURNS = [("a", False), ("a", False), ("a", True), ("b", False), ("a", False), ("b", False)]
PAIR = ("high", "low")  # Wan 2.2's models, for the steps with more noise and with less
TIMEOUT_SECONDS = 240


def add_nodes(folder, gguf_add_on=None):
    for name in ("custom_nodes", "input"):  # two servers would race to make the second
        (folder / name).mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name("node.py"), folder / "custom_nodes")
    (machine := folder / "custom_nodes/machine").mkdir(exist_ok=True)
    (machine / "__init__.py").write_text("NODE_CLASS_MAPPINGS = {}")
    shutil.copy(Path(__file__).with_name("small_ram.py"), machine / "prestartup_script.py")
    if gguf_add_on:
        shutil.copytree(gguf_add_on, folder / "custom_nodes/gguf_add_on")


def loader(name, dtype="default"):
    if name.endswith(".gguf"):
        return "UnetLoaderGGUF", {"unet_name": name}
    return "UNETLoader", {"unet_name": f"{name}.safetensors", "weight_dtype": dtype}


def with_lora(model, name, strength):
    inputs = {"model": [model, 0], "lora_name": f"{name}.safetensors", "strength_model": strength}
    return "LoraLoaderModelOnly", inputs


class Server:
    def __init__(self, tree, folder, *arguments, launcher, **variables):
        """`launcher` has the switches for aimdo's, or is None for ComfyUI by itself."""
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        own = folder / f"server{self.port}"
        own.mkdir()
        self.log_path, self.turns = own / "log", 0
        command = [] if launcher is None else ["-m", "aimdo_comfyui", *launcher]
        command += [Path(tree, "main.py"), "--port", str(self.port), "--base-directory", folder]
        command += ["--front-end-root", own, "--user-directory", own, "--temp-directory", own]
        command += ["--database-url", f"sqlite:///{own / 'db'}", "--disable-api-nodes", *arguments]
        environment = {k: v for k, v in os.environ.items() if k != "PYTORCH_CUDA_ALLOC_CONF"}
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *command], stdout=log, stderr=log, env=environment | variables
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def wait_for(self, look):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not (found := look()):
            assert self.process.poll() is None, self.log[-6000:]
            assert time.monotonic() < deadline, self.log[-6000:]
            time.sleep(0.1)
        return found

    def ask(self, path, body=None):
        self.wait_for(lambda: "To see the GUI" in self.log)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        data = None if body is None else json.dumps(body).encode()
        with opener.open(f"http://127.0.0.1:{self.port}/{path}", data) as reply:
            return reply.read().decode()

    def queue(self, **nodes):
        graph = {
            name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in nodes.items()
        }
        return json.loads(self.ask("prompt", {"prompt": graph}))["prompt_id"]

    def outcome(self, job):
        return self.wait_for(lambda: json.loads(self.ask(f"history/{job}")))[job]

    def run(self, **nodes):
        """Returns the result of the node named `out`."""
        outcome = self.outcome(self.queue(**nodes))
        # Last, since after running out of memory the log ends in a long summary.
        error = dict(outcome["status"]["messages"]).get("execution_error", {})
        cause = f"{error.get('exception_type')}: {error.get('exception_message')}"
        assert outcome["status"]["status_str"] == "success", f"{self.log[-6000:]}\n{cause}"
        return outcome["outputs"]["out"]["result"][0]

    def sample(self, model, strength, side, steps):
        self.turns += 1  # so that ComfyUI's cache does not answer
        nodes = {model: loader(model)}
        if strength:
            nodes["lora"] = with_lora(model, "lora", float(strength))
        inputs = {"model": [list(nodes)[-1], 0], "turn": self.turns, "side": side, "steps": steps}
        return self._timed(**nodes, out=("Measure", inputs))

    def sample_video(self, model, size, steps):
        inputs = dict(zip(("frames", "height", "width"), size, strict=True))
        inputs |= {"model": [model, 0], "steps": steps}
        return self._timed(**{model: loader(model)}, out=("MeasureVideo", inputs))

    def sample_pair(self, size):
        """Two steps on each model."""
        self.turns += 1
        inputs = dict(zip(("frames", "height", "width"), size, strict=True))
        nodes, latent = {"start": ("VideoInputs", inputs | {"turn": self.turns})}, ["start", 1]
        for at, name in enumerate(PAIR):
            inputs = {"model": [f"{name}_lora", 0], "latent_image": latent, "noise_seed": 0}
            inputs |= {"positive": ["start", 0], "negative": ["start", 0], "cfg": 1.0, "steps": 4}
            inputs |= {"sampler_name": "euler", "scheduler": "simple"}
            inputs |= {"start_at_step": 2 * at, "end_at_step": 2 * at + 2}
            noise = ("enable", "disable")[at]
            inputs |= {"add_noise": noise, "return_with_leftover_noise": noise}
            nodes[name], latent = loader(name, "fp8_e4m3fn"), [f"{name}_steps", 0]
            nodes[f"{name}_lora"] = with_lora(name, f"{name}_lora", 1.0)
            nodes[f"{name}_steps"] = ("KSamplerAdvanced", inputs)
        inputs = {"model": [f"{PAIR[-1]}_lora", 0], "latent": latent}
        return self._timed(**nodes, out=("Describe", inputs))

    def _timed(self, **nodes):
        self.ask("queue")  # which waits for it to start
        asked_at = time.time()
        result = self.run(**nodes)
        return result | {"times": [at - asked_at for at in result["times"]]}

    def hit_microseconds(self):
        return self.run(out=("MeasureHit", {}))
