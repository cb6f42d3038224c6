"""transformers' models, at under half the memory that they need."""

import copy

import accelerate
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import aimdo
from support.models import plain_and_streaming, streaming
from zoo import SIZES, TOKENS, language_model, prompt

pytestmark = pytest.mark.usefixtures("weight_form")

GENERATION = {
    "max_new_tokens": 6,
    "min_new_tokens": 6,
    "do_sample": False,
    "num_beams": 1,
    "return_dict_in_generate": True,
    "output_logits": True,
}


@torch.no_grad()
def check(plain, model, inputs, card):
    inputs = {name: tensor.to(card.device) for name, tensor in inputs.items()}
    assert model.device == card.device
    with streaming(model):
        for _ in range(1 if model.can_generate() else 2):
            if model.can_generate():
                got, expected = (each.generate(**inputs, **GENERATION) for each in (model, plain))
                assert torch.equal(got.sequences, expected.sequences)
                assert torch.equal(torch.stack(got.logits), torch.stack(expected.logits))
            else:
                assert torch.equal(model(**inputs)[0], plain(**inputs)[0])


def built(auto, kind, **options):
    config = transformers.AutoConfig.for_model(kind, **options)
    return getattr(transformers, f"AutoModel{auto}").from_config(config).eval()


def text():
    return {"input_ids": torch.tensor([[5, 6, 7, 1900]])}


def image():
    return {"pixel_values": torch.randn(1, 3, 32, 32)}


def llava():
    vision = {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 16} | WIDE
    language = language_model().config
    options = {"vision_config": vision, "text_config": language, "image_token_index": 9}
    return built("ForImageTextToText", "llava", **options)


WIDE = SIZES | {"intermediate_size": 512}
STACKS = TOKENS | {"d_model": 256, "decoder_start_token_id": 1, "forced_eos_token_id": None}
for _side in ("encoder", "decoder"):
    STACKS |= {f"{_side}_layers": 3, f"{_side}_attention_heads": 4, f"{_side}_ffn_dim": 512}
EXPERTS = {"num_hidden_layers": 3, "num_experts_per_tok": 2}

SPARSE = {"num_experts": 4, "encoder_sparse_step": 2, "decoder_sparse_step": 2}
WHISPER = STACKS | {"eos_token_id": 2, "begin_suppress_tokens": None}

ARCHITECTURES = {
    "llama": (language_model, text),
    "gpt2": (lambda: language_model("gpt2"), text),
    "gemma3": (lambda: language_model("gemma3_text"), text),
    "phi3": (lambda: language_model("phi3"), text),
    "mamba": (lambda: language_model("mamba"), text),
    "mixtral": (lambda: language_model("mixtral", num_local_experts=4, **EXPERTS), text),
    "qwen3_moe": (
        lambda: language_model("qwen3_moe", num_experts=4, moe_intermediate_size=256, **EXPERTS),
        text,
    ),
    "t5": (lambda: built("ForSeq2SeqLM", "t5", **STACKS, d_ff=512, num_layers=3), text),
    "nllb_moe": (lambda: built("ForSeq2SeqLM", "nllb-moe", **STACKS, **SPARSE), text),
    "bart": (lambda: built("ForSeq2SeqLM", "bart", **STACKS), text),
    "whisper": (
        lambda: built("ForSpeechSeq2Seq", "whisper", **WHISPER),
        lambda: {"input_features": torch.randn(1, 80, 3000)},
    ),
    "wav2vec2": (
        lambda: built("ForCTC", "wav2vec2", **WIDE, conv_dim=[128] * 7),
        lambda: {"input_values": torch.randn(1, 4000)},
    ),
    "llava": (llava, lambda: image() | {"input_ids": torch.tensor([[5, 9, 9, 9, 9, 6]])}),
    "bert": (lambda: built("ForMaskedLM", "bert", **WIDE, vocab_size=2048), text),
    "vit": (lambda: built("ForImageClassification", "vit", **WIDE, image_size=32), image),
    "resnet": (
        lambda: built("", "resnet", hidden_sizes=[512, 512], depths=[4, 8]),
        image,
    ),
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_architecture_gives_the_same_output(card, kind):
    build, inputs = ARCHITECTURES[kind]
    check(*plain_and_streaming(build(), card), inputs(), card)


PRETRAINED = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (transformers.AutoModelForCausalLM, text),
    "openai-community/gpt2": (transformers.AutoModelForCausalLM, text),
    "google-t5/t5-small": (transformers.AutoModelForSeq2SeqLM, text),
    "openai/whisper-tiny": (transformers.AutoModelForSpeechSeq2Seq, ARCHITECTURES["whisper"][1]),
}


def from_checkpoint(auto, folder):
    """The recipe in docs/loading.md."""
    with accelerate.init_empty_weights():
        model = auto.from_config(transformers.AutoConfig.from_pretrained(folder))
    model.tie_weights()
    return aimdo.offload(model.eval(), checkpoint=folder)


@pytest.mark.hub
@pytest.mark.parametrize("name", PRETRAINED)
@pytest.mark.slow
def test_pretrained_model_generates_the_same_tokens_from_its_checkpoint(card, name):
    auto, inputs = PRETRAINED[name]
    folder = snapshot_download(name, allow_patterns=["*config.json", "model.safetensors"])
    # A copy, because CPU kernels' last bits depend on where in its file a mapped weight lies.
    plain = copy.deepcopy(auto.from_pretrained(folder)).to(card.device)
    aimdo.configure(vram_limit=int(0.6 * sum(p.nbytes for p in plain.parameters())))
    model = from_checkpoint(auto, folder)
    model.generation_config = plain.generation_config
    check(plain, model, inputs(), card)


@pytest.mark.parametrize("source", ["memory", "file"])
def test_saving_copying_and_moving(card, tmp_path, source, caplog):
    auto = transformers.AutoModelForCausalLM
    plain, model = plain_and_streaming(language_model(tie_word_embeddings=True), card)
    if source == "file":
        plain.save_pretrained(tmp_path / "first", max_shard_size="5MB")
        model = from_checkpoint(auto, tmp_path / "first")
        assert "copied into RAM" not in caplog.text
    assert model.lm_head.weight is model.model.embed_tokens.weight
    check(plain, model.to(card.device), text(), card)
    model.save_pretrained(tmp_path / "second", max_shard_size="5MB")
    assert len(list(tmp_path.glob("second/*.safetensors"))) >= 3
    saved = auto.from_pretrained(tmp_path / "second").state_dict()
    assert all(torch.equal(saved[key], value.cpu()) for key, value in plain.state_dict().items())
    check(plain, copy.deepcopy(model), text(), card)

    other = language_model(tie_word_embeddings=True).state_dict()
    for each in (plain, model):
        each.load_state_dict(other)
        each.to(torch.bfloat16).resize_token_embeddings(2000)
    assert model.dtype == torch.bfloat16
    assert torch.equal(model(prompt(card)).logits, plain(prompt(card)).logits)
    assert model.cpu().device.type == "cpu"


@pytest.mark.usefixtures("untimed_kernels")
@pytest.mark.slow_without_gpu
@torch.no_grad()
def test_compiled_forward_gives_the_same_logits(card):
    plain, model = plain_and_streaming(language_model(num_hidden_layers=3), card)
    for each in (plain, model):
        backend = "inductor" if card.device.type == "cuda" else "aot_eager"  # C++ takes minutes
        each.forward = torch.compile(each.forward, backend=backend, fullgraph=True)
    with streaming(model):
        for _ in range(2):
            assert torch.equal(model(prompt(card)).logits, plain(prompt(card)).logits)
    aimdo.restore(model)  # the compiler's caches never let go of a model
