"""A 61 GB mixture of Qwen3-30B-A3B's shape, whose experts are fused, with recorded routing."""

import itertools
from functools import partial
from statistics import median

import torch
from transformers import StaticCache

import aimdo
from aimdo_core.experts.meter import RECENT_PASSES
from benchmarks.gauges import GB, Timer
from benchmarks.mixture import llama_cpp, routing
from benchmarks.mixture import model as qwen
from benchmarks.workloads import llama
from benchmarks.workloads.parts import Workload, repeatable_attention, replaying

LONG_PROMPT_TOKENS = 2048
# The figure for misses is of the recent passes, which must not include the prompt's.
FEW_TOKENS, EAGER_TOKENS, STATIC_TOKENS, SUBJECT_TOKENS = 8, RECENT_PASSES + 2, 128, 256
# A second step would find the cache holding just the experts that it needs.
ONCE = {"warm_up_steps": 0, "timed_steps": 1}


class Mixture:
    def __init__(self, job, int8=False):
        self.job, self.layers, self.figures = job, min(qwen.LAYERS, sum(job.depth)), {}
        # The plain one is built in place, so that it never takes RAM too.
        home = job.device if job.run.offloader == "plain" else "cpu"
        self.model = model = qwen.build(int8, home, self.layers, job.simulated)
        self.experts = self.layers * model.config.num_experts
        stacks = [each for each in model.parameters() if each.dim() == 3 and each.shape[2] > 1]
        self.expert_gb = sum(each.nbytes for each in stacks) / self.experts / GB
        self.chosen = routing.enlarge(routing.load(job), self.layers, model.config.num_experts)
        self.driver = qwen.Driver(model, self.chosen, job.device)
        self.warm_up_tokens = routing.WARM_UP_TOKENS if job.timed else FEW_TOKENS
        self.timed_tokens = routing.TIMED_TOKENS if job.timed else FEW_TOKENS
        self.tokens = self.warm_up_tokens + self.timed_tokens

    @repeatable_attention()
    def capture(self, model, warm_up=True):
        prompt = llama.tokens(model, 16, self.job.device)
        cache, self.token = StaticCache(model.config, 2 * self.tokens + 16), prompt[:, :1].clone()
        model(prompt, past_key_values=cache, logits_to_keep=1)
        model.set_experts_implementation("batched_mm")
        self.forward = replaying(
            lambda model: model(self.token, past_key_values=cache).logits, self.job.device
        )
        self.decode(1, model)
        self.driver.position.zero_()
        self.decode(self.warm_up_tokens if warm_up else 1, model)

    def decode(self, count, model):
        """Each token reaches the host, as in generate()."""
        for _ in range(count):
            logits = self.forward(model)
            self.token.fill_(int(logits.argmax()))
        return logits

    def time_the_gpu(self, model):
        """In a graph, the plain model's token takes the GPU's time alone."""
        if self.job.run.offloader == "plain":
            usual = model.config._experts_implementation
            self.capture(model, warm_up=False)
            timer = Timer(partial(self.decode, 1, model), self.job.device)
            self.figures["gpu_seconds"] = median(timer.steps(FEW_TOKENS))
            model.set_experts_implementation(usual)
            del self.forward

    def generating(self, count, **options):
        """Each call has the next subject, since the cache would hold the last one's experts. The
        plain model need not warm up for as long, so its outputs would be others. So what is
        compared is a short answer on the first subject, which follows the timed one."""
        compared = partial(llama.answer, llama.COMPARED_TOKENS, self.job.device, **options)
        subjects = itertools.count(1)

        @repeatable_attention()
        def step(model):
            self.driver.position.fill_(next(subjects) * SUBJECT_TOKENS)
            _, seconds = llama.answer(count, self.job.device, model, **options)
            self.missed_gb = aimdo.stats().expert_bytes_per_pass / GB  # without the prompt's
            self.driver.position.zero_()
            return compared(model)[0], seconds

        return step

    def token_figures(self, model, timer, figures):
        return self.misses(figures, self.missed_gb)

    def misses(self, figures, missed_gb):
        token_gb = self.expert_gb * self.chosen[0].numel()
        share = 1 - figures["saved_gb"] / figures["weights_gb"]
        own = {"missed_gb": missed_gb, "miss_rate": missed_gb / (token_gb * share)}
        return own | {"stored_share": share, "misses_known_ahead": False}

    def graph_figures(self, model, timer, figures):
        room = self.experts - int((figures["weights_gb"] - figures["resident_gb"]) / self.expert_gb)
        own, decoded = self.misses(figures, figures["streamed_gb"]), self.chosen[: self.tokens]
        return own | routing.beside_simple(own["miss_rate"], decoded, room, self.warm_up_tokens)


def graph(job, int8=False):
    if job.run.offloader == "llama.cpp":
        return llama_cpp.measure(job, "token")
    own = Mixture(job, int8)
    options = {"set_up": own.capture, "passes": own.timed_tokens, "more_figures": own.graph_figures}
    return Workload(own.model, partial(own.decode, own.timed_tokens), **options, **ONCE)


def generate(job, int8=False):
    own, slow = Mixture(job, int8), job.run.offloader == "accelerate"
    count = llama.COMPARED_TOKENS if slow or not job.timed else EAGER_TOKENS
    options = {"set_up": own.time_the_gpu, "more_figures": own.token_figures, "passes": count}
    steps = ONCE if slow else {"warm_up_steps": 1, "timed_steps": 2 + 3 * job.run.is_ours}
    options |= {"host_bound": True}
    return Workload(own.model, own.generating(count), figures=own.figures, **options, **steps)


def static(job):
    """transformers then compiles the model, and the compiler captures it."""
    if job.run.offloader == "llama.cpp":
        return llama_cpp.measure(job, "token")
    torch._inductor.config.deterministic = True  # as for FLUX
    own, count = Mixture(job), STATIC_TOKENS if job.timed else llama.COMPARED_TOKENS
    options = {"cache_implementation": "static", "max_cache_len": llama.PROMPT_TOKENS + count}
    steps = {"warm_up_steps": 1, "settling_seconds": 80, "timed_steps": 2, "passes": count}
    return Workload(
        own.model, own.generating(count, **options), more_figures=own.token_figures, **steps
    )


int8_graph, int8_generate = partial(graph, int8=True), partial(generate, int8=True)


def prompt(job):
    if job.run.offloader == "llama.cpp":
        return llama_cpp.measure(job, "prompt")
    own = Mixture(job)
    tokens = llama.tokens(own.model, 64 if job.simulated else LONG_PROMPT_TOKENS, job.device)

    def read(model):
        own.driver.position.zero_()
        return model(tokens, logits_to_keep=1).logits

    def misses(model, timer, figures):
        own_figures = own.misses(figures, figures["streamed_gb"])
        return own_figures | {"miss_rate": None, "misses_known_ahead": True}

    steps = {"warm_up_steps": 2, "settling_seconds": 60, "timed_steps": 3}
    return Workload(own.model, read, more_figures=misses, **steps)
