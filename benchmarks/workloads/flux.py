"""The reference workload: FLUX.1's transformer with random bf16 weights, at 1024 x 1024."""

import functools
import statistics
import time

import torch
from diffusers import FluxTransformer2DModel
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.common.gauges import digest

IMAGE_TOKENS, TEXT_TOKENS = 4096, 512
POOL_ELEMENTS = 1 << 26


def fill(model, device="cpu"):
    """Gives an empty model bf16 weights, the same in every process."""
    # Drawing twelve billion numbers would take minutes, so each weight is its own slice of a pool.
    generator = torch.Generator().manual_seed(0)
    pool = (torch.randn(POOL_ELEMENTS, generator=generator) * 0.02).to(device, torch.bfloat16)
    for index, (name, parameter) in enumerate(model.named_parameters()):
        values = torch.empty(parameter.shape, dtype=torch.bfloat16, device=device)
        for number, piece in enumerate(values.view(-1).split(POOL_ELEMENTS * 15 // 16)):
            piece.copy_(pool[(index + number) * 1009 :][: len(piece)])
        if parameter.dim() == 1 and name.endswith("weight"):
            values += 1
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(values, requires_grad=False))
    return model.eval()


def build_empty(double_blocks=19, single_blocks=38, **config):
    with torch.device("meta"):
        model = FluxTransformer2DModel(
            num_layers=double_blocks, num_single_layers=single_blocks, **config
        )
    return model.bfloat16().eval().requires_grad_(False)


def build(*depth, **config):
    return fill(build_empty(*depth, **config))


def repeatable_attention():
    """Over long contexts cuDNN's attention differs from run to run, in the plain model too."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


def warm_libraries(inputs):
    Stepper(build(1, 1).cuda(), inputs).step()
    torch.cuda.empty_cache()


def make_inputs(device="cuda", image_tokens=IMAGE_TOKENS, text_tokens=TEXT_TOKENS):
    generator = torch.Generator().manual_seed(1)

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(device, torch.bfloat16)

    return {
        "hidden_states": draw(1, image_tokens, 64),
        "encoder_hidden_states": draw(1, text_tokens, 4096),
        "pooled_projections": draw(1, 768),
        "timestep": draw(1).sigmoid(),
        "img_ids": draw(image_tokens, 3),
        "txt_ids": draw(text_tokens, 3),
    }


class Timer:
    """Times calls of `run`, and remembers every distinct output."""

    def __init__(self, run, device):
        self.run, self.digests = run, set()
        self.synchronize = torch.get_device_module(device).synchronize

    def step(self):
        self.synchronize()
        started = time.perf_counter()
        output = self.run()
        self.host_seconds = time.perf_counter() - started
        # The whole device, so that a prefetch for the next step is not had for free.
        self.synchronize()
        seconds = time.perf_counter() - started
        self.digests.add(digest(output))
        return seconds

    def steps(self, count):
        return [self.step() for _ in range(count)]

    def median(self, count):
        return statistics.median(self.steps(count))


def forward_pass(model, inputs):
    return torch.no_grad()(lambda: model(**inputs, return_dict=False)[0])


class Stepper(Timer):
    def __init__(self, model, inputs):
        super().__init__(forward_pass(model, inputs), inputs["timestep"].device)
        self.model, self.inputs = model, inputs


def replaying(run):
    """Captures it at the first call, when the model is in its place."""

    @functools.cache
    def capture():
        for _ in range(3):
            run()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            return graph, run()

    def replay():
        graph, output = capture()
        graph.replay()
        return output

    return replay
