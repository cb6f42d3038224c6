"""Runs each job in a process of its own, on a card of the size that it asks for."""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GIB = 1 << 30
ALLOCATORS = {
    "native": "backend:native",
    "async": "backend:cudaMallocAsync",
    "expandable": "expandable_segments:True",
}


class Ballast:
    """Makes a smaller card by holding the rest. A contestant's context comes out of its share."""

    def __init__(self):
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.held = ctypes.c_uint64()
        context = ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)
        self.free_bytes = self.measure()

    def call(self, name, *arguments):
        if code := getattr(self.driver, name)(*arguments):
            sys.exit(f"{name} failed with CUDA error {code}")

    def measure(self):
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value

    def hold_all_but(self, free_bytes):
        size = ctypes.c_size_t(self.measure() - free_bytes)
        self.call("cuMemAlloc_v2", ctypes.byref(self.held), size)

    def release(self):
        if self.held.value:
            self.call("cuMemFree_v2", self.held)
            self.held.value = 0

    def leave(self, card_bytes):
        """For a process that has yet to start. 0 leaves the whole card."""
        self.release()
        # The last contestant's memory comes back a moment after it exits.
        deadline = time.monotonic() + 30
        while self.measure() < self.free_bytes - GIB // 16 and time.monotonic() < deadline:
            time.sleep(0.1)
        if card_bytes:
            self.hold_all_but(card_bytes)


def add_depth_and_json(parser):
    parser.add_argument("--depth", type=int, nargs=2, default=[19, 38], help="blocks of each kind")
    parser.add_argument("--json", type=Path, help="also write every figure to this file")


def card_name(card):
    return f"{card} GiB" if card else "whole card"


def start(job):
    return subprocess.Popen(
        [sys.executable, "-m", job["module"]],
        env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": ALLOCATORS[job["allocator"]]},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run(jobs, json_path):
    """A job has a module, a name, a card in GiB (0 for the whole one) and an allocator."""
    processes = [start(job) for job in jobs]
    for process in processes:
        while process.stdout.readline() not in ("imported\n", ""):
            pass
    ballast, results = Ballast(), []
    with tempfile.TemporaryDirectory() as folder:
        for index, (job, process) in enumerate(zip(jobs, processes, strict=True)):
            ballast.leave(job["card"] * GIB)
            path, started = Path(folder, f"{index}.json"), time.monotonic()
            log, _ = process.communicate(json.dumps(job | {"result_path": str(path)}) + "\n")
            label = f"{job['module']}: {job['name']}, {card_name(job['card'])}, {job['allocator']}"
            print(f"{label}: {time.monotonic() - started:.0f} s")
            if not path.exists():
                print(log[-1500:])
            results.append(
                job | (json.loads(path.read_text()) if path.exists() else {"failed": True})
            )
            if json_path:
                json_path.write_text(json.dumps(results, indent=1))
    return results


def serve(measure):
    """The job's side. Imports overlap between processes, so nothing touches the GPU before this."""
    print("imported", flush=True)
    job = json.loads(sys.stdin.readline())
    Path(job["result_path"]).write_text(json.dumps(measure(job)))


def verdict(label, value, most):
    print(f"  {'met   ' if value <= most else 'MISSED'} {label}: {value:.4g} (at most {most})")
    return value <= most
