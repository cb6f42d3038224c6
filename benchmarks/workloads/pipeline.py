"""FLUX's text encoders, half of its transformer and its VAE: three prompts on a 16 GiB card."""

import time

import accelerate
import torch
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline
from transformers import BertTokenizer, CLIPTextConfig, CLIPTextModel, T5Config, T5EncoderModel

import aimdo
from benchmarks.common import harness, workload
from benchmarks.common.gauges import digest, machine

JOBS = {"plain": 0, "aimdo": 16, "model offload": 16, "group offload": 16}
PROMPTS, STEPS, PIXELS = ["a cat", "a dog", "a cat a dog"], 20, 1024
# Model offload needs each component to fit on its own.
DEPTH = (10, 20)
T5 = {"d_ff": 10240, "num_layers": 24, "num_heads": 64, "feed_forward_proj": "gated-gelu"}


def build():
    words = {word: index for index, word in enumerate(["<pad>", "a", "cat", "dog", "</s>"])}
    tokenizer = BertTokenizer(vocab=words, pad_token="<pad>", unk_token="</s>", model_max_length=77)
    with accelerate.init_empty_weights():
        clip = CLIPTextModel(CLIPTextConfig(hidden_size=768, num_attention_heads=12))
        t5 = T5EncoderModel(T5Config(d_model=4096, **T5))
        vae = AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[128, 256, 512, 512],
            layers_per_block=2,
            latent_channels=16,
            shift_factor=0.1159,
        )
    t5.tie_weights()
    pipeline = FluxPipeline(
        FlowMatchEulerDiscreteScheduler(),
        workload.fill(vae),
        workload.fill(clip),
        tokenizer,
        workload.fill(t5),
        tokenizer,
        workload.build(*DEPTH),
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def group_offload(pipeline):
    """Leaf level, because block level leaves a text encoder's nested blocks in one group."""
    options = {"use_stream": True, "record_stream": True, "non_blocking": True}
    device = torch.device("cuda")
    pipeline.transformer.enable_group_offload(
        device, offload_type="block_level", num_blocks_per_group=1, **options
    )
    pipeline.enable_group_offload(
        device, offload_type="leaf_level", exclude_modules=["transformer", "vae"], **options
    )


SET_UPS = {
    "plain": lambda pipeline: pipeline.to("cuda"),
    "aimdo": aimdo.offload,
    "model offload": lambda pipeline: pipeline.enable_model_cpu_offload(),
    "group offload": group_offload,
}


def measure(job):
    result, pipeline = machine() | {"seconds": [], "digests": []}, build()
    started = time.perf_counter()
    SET_UPS[job["name"]](pipeline)
    result["set_up_seconds"] = time.perf_counter() - started
    options = {"height": PIXELS, "width": PIXELS, "num_inference_steps": STEPS, "output_type": "pt"}
    for prompt in PROMPTS:
        started = time.perf_counter()
        image = pipeline(prompt, generator=torch.Generator().manual_seed(0), **options).images.cpu()
        result["seconds"].append(time.perf_counter() - started)
        result["digests"].append(digest(image))
    return result


def report(results):
    for name, result in results.items():
        same = "identical" if result["digests"] == results["plain"]["digests"] else "different"
        prompts = "".join(f"{seconds:7.2f}" for seconds in result["seconds"])
        print(f"  {name:15} set-up {result['set_up_seconds']:6.2f} s, prompts{prompts} s, {same}")
    ours = results["aimdo"]
    yield "unlike outputs", int(ours["digests"] != results["plain"]["digests"]), 0
    for peer in ("model offload", "group offload"):
        yield f"three prompts / {peer}", sum(ours["seconds"]) / sum(results[peer]["seconds"]), 1


if __name__ == "__main__":
    harness.serve(measure)
