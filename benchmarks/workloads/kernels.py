"""A step of diffusers' FLUX with GGUF Q4_K weights, by itself and with aimdo's kernels."""

import argparse
import sys

import torch
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
from gguf import GGMLQuantizationType

import aimdo_kernels
from benchmarks.common import harness, workload

VALUES, BYTES = 256, 144  # in a block
STEPS = 7


def q4_k(rows, columns, device):
    """Random codes, under scales that give weights of the usual size."""
    blocks = torch.randint(256, (rows, columns // VALUES, BYTES), dtype=torch.uint8, device=device)
    blocks[..., :4] = torch.tensor([1e-4, 7.5e-4], dtype=torch.float16).view(torch.uint8)
    return GGUFParameter(blocks.flatten(1), quant_type=GGMLQuantizationType.Q4_K)


def build(depth, device, **config):
    model = workload.build_empty(*depth, **config)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear) and layer.in_features % VALUES == 0:
            shape = (layer.in_features, layer.out_features)
            quantised = GGUFLinear(*shape, True, torch.bfloat16, "meta")
            quantised.weight = None
            model.set_submodule(name, quantised)
    workload.fill(model).to(device)
    for layer in model.modules():
        if isinstance(layer, GGUFLinear):
            layer.weight = q4_k(layer.out_features, layer.in_features, device)
    return model


def compare(model, inputs, steps=STEPS):
    stepper = workload.Stepper(model, inputs)
    assert stepper.run().isfinite().all()
    theirs = stepper.median(steps)
    if not aimdo_kernels.install():
        sys.exit(1)
    stepper.step()  # which compiles them
    ours = stepper.median(steps)
    print(f"diffusers {theirs:.3f} s, with the kernels {ours:.3f} s")
    checks = [
        ("unlike outputs", len(stepper.digests) - 1, 0),
        ("step / diffusers'", ours / theirs, 0.7),
    ]
    return all([harness.verdict(*check) for check in checks])  # noqa: C419, so that each is printed


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("--depth", type=int, nargs=2, default=[19, 38], help="blocks of each kind")
    return 0 if compare(build(parser.parse_args().depth, "cuda"), workload.make_inputs()) else 1


if __name__ == "__main__":
    sys.exit(main())
