"""All of a Llama with random bf16 weights, trained with gradient checkpointing."""

import accelerate
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.workloads import llama
from benchmarks.workloads.loop import Loop, make_repeatable
from benchmarks.workloads.parts import fill, written

BATCH = (2, 2048)
SIZES_3B = {"hidden_size": 3072, "intermediate_size": 8192, "num_attention_heads": 24}
SIZES_3B |= {"num_hidden_layers": 28, "tie_word_embeddings": True}
SIZES_8B = {"num_hidden_layers": 32}


def _training(job, name, sizes, **options):
    make_repeatable()
    sizes = llama.CONFIG | sizes | (llama.TINY if job.simulated else {})
    sizes["num_hidden_layers"] = min(sizes["num_hidden_layers"], sum(job.depth))
    shape = (2, 8) if job.simulated else BATCH

    def build():
        with accelerate.init_empty_weights():
            model = LlamaForCausalLM(LlamaConfig(**sizes, use_cache=False))
        model.tie_weights()
        return fill(model, job.device)

    def loss_of(model, batch):
        generator = torch.Generator(job.device).manual_seed(batch)
        tokens = torch.randint(sizes["vocab_size"], shape, generator=generator, device=job.device)
        return model(tokens, labels=tokens).loss

    def load():
        model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).train()
        model.gradient_checkpointing_enable()
        return model

    folder = written(job, name, lambda path: build().save_pretrained(path, max_shard_size="2GB"))
    _warm_libraries(job, loss_of, sizes)
    return Loop(job, loss_of, **options).workload(None, load=load)


def _warm_libraries(job, loss_of, sizes):
    """They take RAM, as they do for the plain model."""
    with torch.device(job.device):
        few = {"num_hidden_layers": 1, "intermediate_size": 256, "hidden_size": 768}
        few |= {"num_attention_heads": 8, "use_cache": False}
        model = LlamaForCausalLM(LlamaConfig(**sizes | few)).bfloat16()
    loss_of(model, 0).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.AdamW(model.parameters()).step()
    del model
    torch.cuda.empty_cache()


def llama_3b(job):
    return _training(job, "llama_3b", SIZES_3B, warm_up_steps=7, timed_steps=7)


def llama_3b_x8(job):
    return _training(job, "llama_3b", SIZES_3B, batches=8, warm_up_steps=3, timed_steps=3)


def llama_8b_x8(job):
    """Fused, or the plain model's temporaries would not fit in 80 GB."""
    steps = {"warm_up_steps": 2, "timed_steps": 2}
    return _training(job, "llama_8b", SIZES_8B, batches=8, fused=True, **steps)
