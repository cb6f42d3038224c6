"""Puts a workload's model on the device: whole, through aimdo in one of its set-ups, or a peer."""

import os
import sys
from contextlib import ExitStack
from functools import partial

import torch

import aimdo
from aimdo_core.device.registry import open_device, open_devices
from aimdo_core.engine.model import models_on
from aimdo_core.packing import unpacking
from benchmarks.peers import PEERS

_handles = []  # some peers let go of the model when what they return is dropped


def unpack_kernel():
    return unpacking.unpacker_for(open_device(aimdo.backend(), None))


def _hide_hooks():
    aimdo.backend()._library.aimdo_hooks_install = lambda: 0


def _install_kernels():
    import aimdo_kernels

    if not aimdo_kernels.install():
        sys.exit("aimdo-kernels cannot run here")


# What each of aimdo's set-ups does before the clock starts.
SET_UPS = {
    "aimdo": lambda: None,
    "aimdo-raw": lambda: None,
    "aimdo-packed": unpack_kernel,
    "aimdo-kernels": _install_kernels,
    "aimdo-no-virtual-memory": lambda: os.environ.update(AIMDO_VIRTUAL_MEMORY="0"),
    "aimdo-no-hooks": _hide_hooks,
    "aimdo-no-pinning": lambda: aimdo.configure(pinned_limit=0),
    "aimdo-staged": lambda: aimdo.configure(pinned_limit="64MiB"),  # only staging
    "aimdo-no-file-locks": lambda: None,
    "aimdo-1gib-locks": lambda: None,
    "aimdo-no-lease": lambda: None,
}

COMPRESS = {"aimdo-raw": False, "aimdo-packed": True}


def is_deciding():
    """Whether more steps would have aimdo pack a model, or undo that."""
    return any(each.packing.is_deciding() for at in open_devices() for each in models_on(at))


def _plain(job, work):
    return (work.model or work.load()).to(job.device)


def _peer(job, work):
    model = work.model or work.load().to("cpu")
    _handles.append(PEERS[job.run.offloader](model, job.run.card_gib))
    return model


def _aimdo(job, work):
    compress = COMPRESS.get(job.run.offloader)
    # With no ballast to make the card small, a limit makes half of the weights stream.
    limited = job.run.card_gib and not job.timed
    if limited and isinstance(work.model, torch.nn.Module):  # early, so that it starts packed
        aimdo.configure(vram_limit=sum(each.nbytes for each in work.model.parameters()) // 2)
    with ExitStack() as stack:
        if job.run.offloader == "aimdo-no-lease":
            # A file that is open for writing is granted no lease, as on most network file systems.
            for path in work.checkpoint.glob("*.safetensors"):
                stack.enter_context(path.open("r+b"))
        if work.model:
            model = aimdo.offload(work.model, checkpoint=work.checkpoint, compress=compress)
        else:
            model = aimdo.load(work.load, compress=compress)
    if limited:
        aimdo.configure(vram_limit=aimdo.stats().weight_bytes // 2)
    return model


def prepare(job):
    """Returns the function that places a workload's model, which is all that is timed."""
    name = job.run.offloader
    if name not in {"plain", *SET_UPS, *PEERS}:
        sys.exit(f"There is no offloader {name}: try plain, {', '.join([*SET_UPS, *PEERS])}.")
    if not job.run.is_ours:
        return partial(_peer if job.run.is_peer else _plain, job)
    SET_UPS[name]()
    return partial(_plain if name == "aimdo-kernels" else _aimdo, job)
