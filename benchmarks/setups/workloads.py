"""Each builds a model on the CPU, and gives the step that a user would run on it."""

import functools
import os

import accelerate
import peft
import torch
from diffusers import WanTransformer3DModel
from transformers import StaticCache

from benchmarks.common import llama, workload

LORA = {"r": 16, "target_modules": ["to_q", "to_k", "to_v", "to_out.0"], "init_lora_weights": False}
# 81 frames at 480 x 832.
VIDEO_LATENTS = (1, 16, 21, 60, 104)
TOKENS_PER_STEP = 4
# Or it picks among reductions by timing them, and two runs of the plain model may differ.
COMPILING = {"fullgraph": True, "options": {"deterministic": True}}


def _inference(model, inputs):
    return model, workload.forward_pass(model, inputs)


def compiled_blocks(depth, device):
    model = workload.build(*depth)
    model.compile_repeated_blocks(**COMPILING)
    return _inference(model, workload.make_inputs(device))


def compiled_whole(depth, device):
    model = workload.build(*depth)
    model.compile(**COMPILING)
    return _inference(model, workload.make_inputs(device))


def graph(depth, device):
    model, step = eager(depth, device)
    return model, workload.replaying(step)


def _decoding(depth, device, wrap):
    """A step is a few tokens after the same prompt. Each reaches the host, as in generate()."""
    model = llama.build(num_hidden_layers=min(32, sum(depth)))
    prompt = llama.tokens(model, llama.PROMPT_TOKENS, device)
    cache, token = StaticCache(model.config, 2 * llama.PROMPT_TOKENS), prompt[:, :1].clone()
    prefill = functools.cache(lambda: model(prompt, past_key_values=cache, logits_to_keep=1))
    forward = wrap(lambda: model(token, past_key_values=cache).logits)

    @torch.no_grad()
    def step():
        prefill()
        for _ in range(TOKENS_PER_STEP):
            logits = forward()
            token.fill_(int(logits.argmax()))
        lengths = [layer.cumulative_length for layer in cache.layers]
        torch._foreach_sub_(lengths, TOKENS_PER_STEP)
        token.copy_(prompt[:, :1])
        return logits

    return model, step


def decoding(depth, device):
    return _decoding(depth, device, lambda forward: forward)


def decoding_graph(depth, device):
    return _decoding(depth, device, workload.replaying)


def eager(depth, device):
    return _inference(workload.build(*depth), workload.make_inputs(device))


def small_image(depth, device):
    return _inference(workload.build(*depth), workload.make_inputs(device, image_tokens=1024))


def lora(depth, device):
    """Its result is the adapters' gradients."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # which deterministic training insists on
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
