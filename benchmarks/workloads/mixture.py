"""A 61 GB mixture of Qwen3-30B-A3B's shape, whose experts are fused, with recorded routing."""

from functools import partial

from transformers import StaticCache

import aimdo
from benchmarks.gauges import GB
from benchmarks.mixture import llama_cpp, routing
from benchmarks.mixture import model as qwen
from benchmarks.workloads import llama
from benchmarks.workloads.parts import Workload, repeatable_attention, replaying

LONG_PROMPT_TOKENS = 2048
FEW_TOKENS = 8
# A second step would find the cache holding just the experts that it needs.
ONCE = {"warm_up_steps": 0, "timed_steps": 1}


class Mixture:
    def __init__(self, job, int8=False):
        self.job, self.layers = job, min(qwen.LAYERS, sum(job.depth))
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
    def capture(self, model):
        prompt = llama.tokens(model, 16, self.job.device)
        cache, self.token = StaticCache(model.config, 2 * self.tokens + 16), prompt[:, :1].clone()
        model(prompt, past_key_values=cache, logits_to_keep=1)
        model.set_experts_implementation("batched_mm")
        self.forward = replaying(
            lambda model: model(self.token, past_key_values=cache).logits, self.job.device
        )
        self.decode(1, model)
        self.driver.position.zero_()
        self.decode(self.warm_up_tokens, model)

    def decode(self, count, model):
        """Each token reaches the host, as in generate()."""
        for _ in range(count):
            logits = self.forward(model)
            self.token.fill_(int(logits.argmax()))
        return logits

    def warm_cache(self, model):
        """Leaves the routing where generate() begins: its prompt is what has just been decoded."""
        if self.job.run.is_ours:
            usual = model.config._experts_implementation
            self.capture(model)
            self.decode(self.timed_tokens, model)
            model.set_experts_implementation(usual)
            del self.forward
        self.driver.position.fill_(max(0, self.tokens - llama.PROMPT_TOKENS))

    def misses(self, figures, missed_gb):
        token_gb = self.expert_gb * self.chosen[0].numel()
        token_gb *= 1 - figures["saved_gb"] / figures["weights_gb"]
        rate = missed_gb / token_gb
        return {"missed_gb": missed_gb, "miss_rate": rate, "misses_known_ahead": False}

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
    def misses(model, timer, figures):  # without the prompt's
        return own.misses(figures, aimdo.stats().expert_bytes_per_pass / GB)

    own = Mixture(job, int8)
    return llama.generating(job, own.model, set_up=own.warm_cache, more_figures=misses, **ONCE)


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
        return {"missed_gb": figures["streamed_gb"], "misses_known_ahead": True}

    steps = {"warm_up_steps": 1, "timed_steps": 3}
    return Workload(own.model, read, set_up=own.warm_cache, more_figures=misses, **steps)
