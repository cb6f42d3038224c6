"""Each builds a model on the CPU, and gives the step that a user would run on it."""

import accelerate
import peft
import torch
from diffusers import WanTransformer3DModel

from benchmarks.common import workload

LORA = {"r": 16, "target_modules": ["to_q", "to_k", "to_v", "to_out.0"], "init_lora_weights": False}
# 81 frames at 480 x 832.
VIDEO_LATENTS = (1, 16, 21, 60, 104)


def _inference(model, inputs):
    return model, workload.forward_pass(model, inputs)


def compiled_blocks(depth, device):
    model = workload.build(*depth)
    model.compile_repeated_blocks(fullgraph=True)
    return _inference(model, workload.make_inputs(device))


def compiled_whole(depth, device):
    model = workload.build(*depth)
    model.compile(fullgraph=True)
    return _inference(model, workload.make_inputs(device))


def eager(depth, device):
    return _inference(workload.build(*depth), workload.make_inputs(device))


def small_image(depth, device):
    return _inference(workload.build(*depth), workload.make_inputs(device, image_tokens=1024))


def lora(depth, device):
    """Its result is the adapters' gradients."""
    torch.manual_seed(0)
    # cuDNN's attention crashes the plain model's backward pass. Others must be told to repeat.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    model, inputs = workload.build(*depth).train(), workload.make_inputs(device)
    model.add_adapter(peft.LoraConfig(**LORA))
    model.enable_gradient_checkpointing()

    def step():
        model.zero_grad()
        model(**inputs, return_dict=False)[0].float().square().mean().backward()
        return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])

    return model, step


def video(depth, device):
    with accelerate.init_empty_weights():
        model = WanTransformer3DModel(num_layers=min(40, sum(depth)))
    generator = torch.Generator().manual_seed(1)
    shapes = {"hidden_states": VIDEO_LATENTS, "encoder_hidden_states": (1, 512, 4096)}
    inputs = {
        name: torch.randn(shape, generator=generator).to(device, torch.bfloat16)
        for name, shape in shapes.items()
    }
    return _inference(workload.fill(model), inputs | {"timestep": torch.ones(1, device=device)})
