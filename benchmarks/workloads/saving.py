"""Saving a loaded model: FLUX.1's transformer, which its library writes in shards of 10 GB."""

import os
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch

import aimdo
from aimdo_core.torch_compat.plain_tensors import same_bytes
from benchmarks import gauges
from benchmarks.gauges import GB
from benchmarks.workloads import formats

# A thread would miss the peak, since safetensors holds the GIL while it writes.
SAMPLER = """
import re, select, sys
peak = 0
print(flush=True)
while not peak or not select.select([sys.stdin], [], [], 0.01)[0]:
    status = open(f"/proc/{sys.argv[1]}/status").read()
    peak = max(peak, int(re.search(r"RssAnon:\\s+(\\d+)", status)[1]))
print(peak << 10)
"""


def _peak_private_bytes(action):
    command = [sys.executable, "-S", "-c", SAMPLER, str(os.getpid())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as sampler:
        sampler.stdout.readline()
        action()
        return int(sampler.communicate()[0])


def _shards_in(folder):
    return {
        path.name: torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)
        for path in folder.glob("*.safetensors")
    }


def _check_files(saved, published):
    """The plain model wrote those, in the same way. Returns the size of the largest."""
    ours, theirs = _shards_in(saved), _shards_in(Path(published))
    if ours.keys() != theirs.keys() or not all(same_bytes(ours[k], theirs[k]) for k in ours):
        sys.exit("the saved files are not the plain model's")
    return max(map(len, ours.values()))


def _save(job, model, timer, figures):
    folder, published = job.folder / f"saved-{os.getpid()}", model.config["_name_or_path"]
    uploaded, ram, started = aimdo.stats().uploaded_bytes, gauges.Ram(), time.perf_counter()
    peak = _peak_private_bytes(partial(model.save_pretrained, folder)) - ram.private
    seconds, kept = time.perf_counter() - started, ram.private_bytes()
    timer.step()  # whose output is compared with the others
    uploaded_gb = (aimdo.stats().uploaded_bytes - uploaded) / GB
    shard_bytes = _check_files(folder, published)
    shutil.rmtree(folder)
    return {
        "save_seconds": seconds,
        "save_peak_ram_gb": peak / GB,
        "save_peak_over_shard": peak / shard_bytes,
        "save_kept_ram_gb": kept / GB,
        "uploaded_again_gb": uploaded_gb - figures["streamed_gb"],
    }


def pretrained(job):
    work = formats.bf16(job)
    work.warm_up_steps, work.timed_steps, work.more_figures = 4, 2, partial(_save, job)
    return work
