"""A process that keeps going over a VBAR, and runs the lines that it is sent."""

import itertools
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import aimdo


class Neighbour:
    def __init__(self, card_name, size):
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__), card_name, str(size)],
            env=os.environ | {"AIMDO_SIM_VRAM": "96MiB"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        return eval(self.process.stdout.readline())

    def wait_until(self, condition):
        deadline = time.monotonic() + 30
        while not self.ask(condition):
            assert time.monotonic() < deadline, (condition, self.ask("vbar.resident_bytes"))
            time.sleep(0.05)

    def leave(self):
        self.process.communicate("", timeout=60)
        assert self.process.returncode == 0


def allocate(size):
    runtime = aimdo.backend()._runtime
    if hasattr(runtime, "controls"):
        return runtime.allocate(size)
    import torch

    torch.empty(size, dtype=torch.uint8, device="cuda")
    return None


def serve(card_name, size):
    runtime = aimdo.backend()._runtime
    if card_name:
        getattr(runtime, "controls", aimdo.backend()._library).aimdo_sim_share(card_name.encode())
        runtime.shared_name = card_name
    sys.stdin.readline()
    vbar, busy, ending = aimdo.VBAR(size), threading.Event(), threading.Event()

    def work():
        for offset in itertools.cycle(range(0, vbar.size, vbar.page_size)):
            busy.wait()
            if ending.is_set():
                return
            with vbar.pinned(offset, 1):
                time.sleep(0.0002)

    worker = threading.Thread(target=work, daemon=True)  # or an error would look like a hang
    worker.start()
    busy.set()
    print(True, flush=True)
    for line in sys.stdin:
        print(repr(eval(line, globals(), {"vbar": vbar, "busy": busy})), flush=True)
    ending.set()
    busy.set()
    worker.join()
    vbar.close()


if __name__ == "__main__":
    serve(*sys.argv[1:])
