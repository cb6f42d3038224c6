"""aimdo beside the floor and its peers, on a 23.8 GB transformer. See docs/benchmarks.md."""

import argparse
import ctypes
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import report

GIB = 1 << 30
PEERS = ["diffusers", "cache-dit", "mmgp", "comfy-aimdo"]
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

    def leave(self, card_bytes):
        """0 leaves the whole card."""
        if self.held.value:
            self.call("cuMemFree_v2", self.held)
            self.held.value = 0
        # The last contestant's memory comes back a moment after it exits.
        deadline = time.monotonic() + 30
        while self.measure() < self.free_bytes - GIB // 16 and time.monotonic() < deadline:
            time.sleep(0.1)
        if card_bytes:
            size = ctypes.c_size_t(self.measure() - card_bytes)
            self.call("cuMemAlloc_v2", ctypes.byref(self.held), size)


def plan(options):
    """Each job is a contestant, a card (0 for the whole one) and an allocator."""
    jobs = [("plain", 0, mode) for mode in dict.fromkeys(["native", *options.allocators])]
    jobs.append(("aimdo", 0, "native"))
    for index, card in enumerate(options.cards):
        jobs += [("aimdo", card, mode) for mode in (["native"] if index else options.allocators)]
    return jobs + [(peer, card, "native") for card in options.cards for peer in options.peers]


def start(allocator):
    return subprocess.Popen(
        [sys.executable, Path(__file__).with_name("contestant.py")],
        env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": ALLOCATORS[allocator]},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run(jobs, depth, folder):
    processes = [start(allocator) for _, _, allocator in jobs]
    for process in processes:
        while process.stdout.readline() not in ("imported\n", ""):
            pass
    ballast = Ballast()
    for index, ((name, card, mode), process) in enumerate(zip(jobs, processes, strict=True)):
        ballast.leave(card * GIB)
        path, started = folder / f"{index}.json", time.monotonic()
        job = {"name": name, "card_bytes": card * GIB, "depth": depth, "result_path": str(path)}
        log, _ = process.communicate(json.dumps(job) + "\n")
        print(f"{name}, {report.card_name(card)}, {mode}: {time.monotonic() - started:.0f} s")
        if not path.exists():
            print(log[-1500:])
        result = json.loads(path.read_text()) if path.exists() else {"failed": True}
        yield {"name": name, "card": card, "allocator": mode} | result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", type=int, nargs="*", default=[16, 12], metavar="GIB")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--allocators", nargs="+", choices=ALLOCATORS, default=list(ALLOCATORS))
    parser.add_argument("--depth", type=int, nargs=2, default=[19, 38], help="blocks of each kind")
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    options = parser.parse_args()

    results = []
    with tempfile.TemporaryDirectory() as folder:
        for result in run(plan(options), options.depth, Path(folder)):
            results.append(result)
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))
    return 0 if report.show(results) else 1


if __name__ == "__main__":
    sys.exit(main())
