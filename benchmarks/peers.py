"""How each of the other offloaders is set up, at the best settings known to us."""

import torch
from torch import nn
from torch.nn import functional

import aimdo


def diffusers_group(model, card_gib):
    """In a pipeline the rest is by leaf, since block level leaves a text encoder in one group."""
    device = torch.device("cuda")
    options = {"use_stream": True, "record_stream": True, "non_blocking": True}
    getattr(model, "transformer", model).enable_group_offload(
        device, offload_type="block_level", num_blocks_per_group=1, **options
    )
    if not isinstance(model, nn.Module):
        model.enable_group_offload(
            device, offload_type="leaf_level", exclude_modules=["transformer", "vae"], **options
        )


def device_map(model, card_gib):
    import accelerate

    room = {0: torch.cuda.mem_get_info()[0] - (512 << 20), "cpu": "64GiB"}
    places = accelerate.infer_auto_device_map(model, room, model._no_split_modules)
    return accelerate.dispatch_model(model, places)


def offloaded_cache(model, card_gib):
    """aimdo has the weights, and transformers moves the KV cache."""
    model.generation_config.cache_implementation = "offloaded"
    return aimdo.offload(model)


def cache_dit(model, card_gib):
    from cache_dit import layerwise_cpu_offload

    # 300 resident layers fill a 16 GiB card, and each GiB less holds about 23 fewer.
    persistent = 300 - 23 * (16 - card_gib)
    return layerwise_cpu_offload(
        model,
        onload_device="cuda",
        async_transfer=True,
        transfer_buckets=4,
        non_blocking=True,
        persistent_buckets=persistent,
        persistent_bins=19,
        max_inflight_prefetch_bytes="1GiB",
    )


def mmgp(model, card_gib):
    from mmgp import offload

    return offload.all(
        {"transformer": model},
        pinnedMemory=True,
        quantizeTransformer=False,
        convertWeightsFloatTo=None,
        budgets={"transformer": 14000 - 1024 * (16 - card_gib)},
        perc_reserved_mem_max=0.9,
        vram_safety_coefficient=0.95,
    )


def comfy_aimdo_vbar(size):
    from comfy_aimdo import control

    assert control.init()
    assert control.devctxs or control.init_device(0)
    from comfy_aimdo import model_vbar

    return model_vbar, model_vbar.ModelVBAR(size, 0)


def comfy_aimdo(model, card_gib):
    """Per layer: fault, upload if the signature changed or there is no room, compute, unpin."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    model_vbar, vbar = comfy_aimdo_vbar(sum(layer.weight.nbytes + 512 for layer in layers))
    from comfy_aimdo.torch import aimdo_to_tensor

    device = torch.device("cuda", 0)

    def take_over(layer):
        host = layer._parameters.pop("weight").data
        torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0)
        allocation = vbar.alloc(host.nbytes)
        last_signature = weight = None

        def forward(x):
            nonlocal last_signature, weight
            signature = model_vbar.vbar_fault(allocation)
            if signature is None:
                return functional.linear(x, host.to(device, non_blocking=True), layer.bias)
            if not model_vbar.vbar_signature_compare(signature, last_signature):
                weight = aimdo_to_tensor(allocation, device).view(host.dtype).view(host.shape)
                weight.copy_(host, non_blocking=True)
                last_signature = signature
            output = functional.linear(x, weight, layer.bias)
            model_vbar.vbar_unpin(allocation)
            return output

        layer.forward = forward

    for layer in layers:
        take_over(layer)
    model.to(device)
    return vbar


PEERS = {
    "accelerate": device_map,
    "cache-dit": cache_dit,
    "comfy-aimdo": comfy_aimdo,
    "diffusers-group": diffusers_group,
    "diffusers-model": lambda pipeline, card_gib: pipeline.enable_model_cpu_offload(),
    "mmgp": mmgp,
    "offloaded-cache": offloaded_cache,
    # Its weights stay on the card. The workload makes its optimiser.
    "torchao": lambda model, card_gib: model.cuda(),
}
