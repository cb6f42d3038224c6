"""The reference workload: FLUX.1's transformer with random bf16 weights, at 1024 x 1024."""

import time
from statistics import median

import torch
from diffusers import FluxTransformer2DModel

import aimdo
from benchmarks import gauges
from benchmarks.workloads.loop import Loop, make_repeatable
from benchmarks.workloads.parts import Workload, draw, fill, forward, replaying

IMAGE_TOKENS, TEXT_TOKENS = 4096, 512
TINY, TINY_TOKENS = {"num_attention_heads": 2}, 8
LORA = {"r": 16, "target_modules": ["to_q", "to_k", "to_v", "to_out.0"], "init_lora_weights": False}
# Or it picks among reductions by timing them, and two runs of the plain model may differ.
COMPILING = {"fullgraph": True, "options": {"deterministic": True}}
# One step's time varies by more than the 3% that recovery is allowed.
SQUEEZES, SQUEEZE_BYTES, LEAST_SQUEEZED_GIB = 3, 4 << 30, 8


def build_empty(depth, tiny):
    with torch.device("meta"):
        model = FluxTransformer2DModel(
            num_layers=depth[0], num_single_layers=depth[1], **TINY if tiny else {}
        )
    return model.bfloat16().eval().requires_grad_(False)


def build(depth, tiny):
    return fill(build_empty(depth, tiny))


def make_inputs(device, image_tokens=IMAGE_TOKENS):
    """Also warms the GPU's libraries with them, so that no start pays for loading those."""
    image, text = (image_tokens, TEXT_TOKENS) if device == "cuda" else (TINY_TOKENS, TINY_TOKENS)
    inputs = draw(
        device,
        hidden_states=(1, image, 64),
        encoder_hidden_states=(1, text, 4096),
        pooled_projections=(1, 768),
        timestep=(1,),
        img_ids=(image, 3),
        txt_ids=(text, 3),
    )
    inputs["timestep"].sigmoid_()
    if device == "cuda":
        forward(inputs)(build((1, 1), tiny=False).cuda())
        torch.cuda.empty_cache()
    return inputs


def _squeeze(timer):
    """Holds a large tensor for a while, and measures the third step after it is freed."""
    usual, started = median(timer.steps(3)), time.perf_counter()
    tensor = torch.ones(SQUEEZE_BYTES, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    allocating = time.perf_counter() - started
    timer.steps(2)
    del tensor
    timer.steps(2)
    before = aimdo.stats().uploaded_bytes
    return allocating, timer.step() / usual, (aimdo.stats().uploaded_bytes - before) / gauges.GB


def _recovery(model, timer, figures):
    squeezes = [_squeeze(timer) for _ in range(SQUEEZES)]
    allocating, ratio, streamed_gb = map(median, zip(*squeezes, strict=True))
    return {
        "allocating_seconds": allocating,
        "recovered_time_ratio": ratio,
        "recovered_bytes_ratio": streamed_gb / figures["streamed_gb"] if streamed_gb else 0,
    }


def _eager(job, image_tokens=IMAGE_TOKENS, **options):
    inputs = make_inputs(job.device, image_tokens)
    return Workload(build(job.depth, job.simulated), forward(inputs), **options)


def step(job):
    squeezed = job.run.offloader == "aimdo" and job.run.card_gib >= LEAST_SQUEEZED_GIB and job.timed
    return _eager(job, more_figures=_recovery) if squeezed else _eager(job)


def small(job):
    return _eager(job, image_tokens=1024, host_bound=True)


def _compiled(job, compile_model):
    def tune(model):
        work.step(model)
        gauges.reset_peak_vram(job.device)  # or tuning its kernels would count as activations

    work = _eager(job, set_up=tune)
    compile_model(work.model, **COMPILING)
    return work


def compiled_blocks(job):
    return _compiled(job, FluxTransformer2DModel.compile_repeated_blocks)


def compiled(job):
    return _compiled(job, FluxTransformer2DModel.compile)


def graph(job):
    work = _eager(job)
    return Workload(work.model, replaying(work.step, job.device))


def _lora(job, *, checkpointing):
    import peft

    make_repeatable()
    work = _eager(job)
    torch.manual_seed(0)
    work.model.train().add_adapter(peft.LoraConfig(**LORA))
    if checkpointing:
        work.model.enable_gradient_checkpointing()
    loop = Loop(job, lambda model, batch: work.step(model).float().square().mean())
    return loop.workload(work.model)


def lora(job):
    return _lora(job, checkpointing=True)


def lora_all_saved(job):
    return _lora(job, checkpointing=False)
