"""Manages a model's weights by hand in a VBAR, as a framework with its own layers would."""

import torch

import aimdo

LAYERS, WIDTH = 16, 1024
weights = [torch.randn(WIDTH, WIDTH) / WIDTH**0.5 for _ in range(LAYERS)]  # 4 MiB each, in RAM
signatures = {}  # for each layer, the signature that its range had when we last filled it


def forward(vbar, x):
    """Returns the output, and how many weights had to be uploaded."""
    uploads = 0
    for layer, weight in enumerate(weights):
        offset = layer * weight.nbytes
        with vbar.pinned(offset, weight.nbytes) as signature:
            if signature is None:  # there is no room, so use a temporary copy
                on_device = weight.to(vbar.device)
                uploads += 1
            else:
                on_device = vbar.tensor(offset, weight.nbytes).view(weight.dtype).view(weight.shape)
                if signature != signatures.get(layer):  # the range is new, or has been evicted
                    on_device.copy_(weight)
                    signatures[layer] = signature
                    uploads += 1
            x = torch.tanh(x @ on_device)  # use it only while it is pinned
    return x, uploads


with aimdo.VBAR(sum(weight.nbytes for weight in weights)) as vbar:
    x = expected = torch.randn(8, WIDTH, device=vbar.device)
    for weight in weights:
        expected = torch.tanh(expected @ weight.to(vbar.device))

    # The limit stands in for another program that takes memory, and later gives it back.
    for limit in (None, None, "32MiB", None, None):
        aimdo.configure(vram_limit=limit)
        vbar.prioritize()  # lets it grow again at once
        output, uploads = forward(vbar, x)
        verdict = "right" if torch.equal(output, expected) else "WRONG"
        print(f"limit {limit}: uploaded {uploads} of {LAYERS} layers, and the output is {verdict}")
