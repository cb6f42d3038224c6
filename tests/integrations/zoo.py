"""Small random models of real architectures, with a dozen MiB of weights or so."""

import diffusers
import torch
import transformers

SIZES = {"hidden_size": 256, "num_hidden_layers": 6, "num_attention_heads": 4}
TOKENS = {"vocab_size": 2048, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
DECODER = SIZES | TOKENS | {"intermediate_size": 512, "num_key_value_heads": 2, "head_dim": 64}


def language_model(kind="llama", **options):
    config = transformers.AutoConfig.for_model(kind, **(DECODER | options))
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def prompt(card):
    return torch.tensor([[5, 6, 7, 1900]], device=card.device)


def flux_pipeline():
    """With every component but the tokenizers' real vocabularies."""
    words = {word: index for index, word in enumerate(["<pad>", "a", "cat", "dog", "</s>"])}
    tokenizer = transformers.BertTokenizer(
        vocab=words, pad_token="<pad>", unk_token="</s>", model_max_length=16
    )
    clip = transformers.CLIPTextConfig(**SIZES | {"num_hidden_layers": 2}, intermediate_size=256)
    clip.update({"vocab_size": 64, "bos_token_id": 0, "eos_token_id": 2})
    t5 = transformers.T5Config(vocab_size=64, d_model=256, d_ff=512, num_layers=4, num_heads=4)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=2,
        attention_head_dim=64,
        num_attention_heads=4,
        joint_attention_dim=256,
        pooled_projection_dim=256,
        axes_dims_rope=(16, 24, 24),
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(64,), shift_factor=0.1)
    pipeline = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae.eval(),
        text_encoder=transformers.CLIPTextModel(clip).eval(),
        tokenizer=tokenizer,
        text_encoder_2=transformers.T5EncoderModel(t5).eval(),
        tokenizer_2=tokenizer,
        transformer=transformer.eval(),
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def draw(pipeline):
    """The bytes of a small image."""
    pipeline.set_progress_bar_config(disable=True)
    size, generator = {"height": 16, "width": 16}, torch.Generator().manual_seed(0)
    return pipeline("a cat", num_inference_steps=2, generator=generator, **size)[0][0].tobytes()
