"""An ordinary training loop: AdamW, with clipping. A step's output is its losses, and the last
one's also has a checksum of every trained weight."""

import os
import time
from collections import Counter

import torch

from aimdo_core.device.registry import open_devices
from benchmarks import gauges
from benchmarks.gauges import GB
from benchmarks.processes import note
from benchmarks.workloads.parts import Workload

SUMMED_ELEMENTS = 1 << 22
SLOW_SECONDS = 4
FUSED = {"fused": True}


def make_repeatable():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # which deterministic training insists on
    # cuDNN's attention crashes the plain model's backward pass. Others must be told to repeat.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False


def _checksum(parameter):
    """Of its bits and their places. Hashing it on the host would take longer than the run."""
    pieces = parameter.detach().clone().view(torch.int16).view(-1).split(SUMMED_ELEMENTS)
    places = torch.arange(1, len(pieces[0]) + 1, device=parameter.device)
    return torch.stack([(piece * places[: len(piece)]).sum() for piece in pieces])


def _trained(model):
    return [each for each in model.parameters() if each.requires_grad]


def _size_gb(tensors):
    return sum(each.nbytes for each in tensors) / GB


class Loop:
    def __init__(self, job, loss_of, batches=1, warm_up_steps=5, timed_steps=5, **options):
        """`options` are AdamW's."""
        self.job, self.loss_of, self.batches, self.options = job, loss_of, batches, options
        self.steps = (warm_up_steps, timed_steps) if job.timed else (2, 1)
        self.figures, self.count = {"batches": batches}, 0
        self.ram_bytes, self.off_card_bytes = [], []

    def workload(self, model, **options):
        self.ram_before = gauges.ram_bytes("RssAnon")
        self.ram_before -= sum(each.nbytes for each in model.parameters()) if model else 0
        steps = dict(zip(("warm_up_steps", "timed_steps"), self.steps, strict=True))
        options |= {"set_up": self.set_up, "more_figures": self.more_figures, "settling_seconds": 0}
        return Workload(model, self.step, figures=self.figures, **steps, **options)

    def set_up(self, model):
        make = torch.optim.AdamW
        if self.job.run.offloader == "torchao":
            from torchao.optim import CPUOffloadOptimizer

            def make(parameters, **options):
                return CPUOffloadOptimizer(parameters, offload_gradients=True, **options | FUSED)

        self.optimiser = make(_trained(model), lr=1e-4, **self.options)

    def sample(self, model):
        """While it warms up, for it takes time."""
        if self.count >= self.steps[0] or not self.job.run.is_ours:
            return
        (device,) = open_devices()
        weights = sum((client.figures() for client in device.clients), Counter())
        self.ram_bytes.append(gauges.ram_bytes("RssAnon") - self.ram_before)
        absent = weights["weight_bytes"] - weights["resident_bytes"]
        self.off_card_bytes.append(absent + device.spilling.transfers.ram_bytes())

    @torch.enable_grad()
    def step(self, model):
        device, losses, started = self.job.device, [], time.perf_counter()
        is_plain = self.job.run.offloader == "plain"
        for batch in range(self.batches):
            if is_plain:
                gauges.reset_peak_vram(device)
                before = gauges.vram_bytes(device)
            loss = self.loss_of(model, self.count * self.batches + batch)
            self.sample(model)
            loss.backward()
            losses.append(loss.detach())
        if is_plain:
            self.figures["batch_gb"] = (gauges.peak_vram_bytes(device) - before) / GB
        if self.job.run.offloader != "torchao":  # which has no gradients left to clip
            torch.nn.utils.clip_grad_norm_(_trained(model), 1.0)
        self.optimiser.step()
        self.sample(model)
        self.optimiser.zero_grad()
        output = torch.stack(losses).view(torch.int32).long()
        torch.get_device_module(device).synchronize()
        seconds, self.count = time.perf_counter() - started, self.count + 1
        self.figures.setdefault("all_seconds", []).append(round(seconds, 3))
        if seconds > SLOW_SECONDS:  # in case the run is cut short
            note(f"  {self.job.run}: step {self.count} took {seconds:.2f} s")
        if self.count == sum(self.steps):
            trained_gb = _size_gb(_trained(model))
            self.figures |= {"gradients_gb": trained_gb, "state_gb": 2 * trained_gb}
            self.figures["model_gb"] = _size_gb(model.parameters())
            self.ram_bytes.append(gauges.ram_bytes("RssAnon") - self.ram_before)
            output = torch.cat([output, *(_checksum(each).to(device) for each in _trained(model))])
        return output, seconds

    def more_figures(self, model, timer, figures):
        peak, off_card = max(self.ram_bytes), max(self.off_card_bytes)
        figures = {"peak_ram_gb": peak / GB, "off_card_gb": off_card / GB}
        return figures | ({"ram_over_off_card": peak / off_card} if off_card else {})
