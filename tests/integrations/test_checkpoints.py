"""`checkpoint=` gives what transformers and diffusers would load, or says why it cannot."""

import accelerate
import diffusers
import pytest
import safetensors.torch
import torch
import transformers

import aimdo

CausalLM = transformers.AutoModelForCausalLM
SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}


def llama():
    return CausalLM.from_config(transformers.LlamaConfig(**SIZES))


def empty(folder, auto=CausalLM, **options):
    with accelerate.init_empty_weights():
        model = auto.from_config(transformers.AutoConfig.from_pretrained(folder), **options)
    model.tie_weights()
    return model


def assert_same(model, expected):
    got = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    torch.testing.assert_close(got, dict(expected.state_dict()), rtol=0, atol=0)


def test_float32_modules_are_never_narrowed(card, tmp_path):
    auto = transformers.AutoModelForTextEncoding
    config = transformers.T5Config(vocab_size=64, d_model=64, d_ff=64, num_layers=1, num_heads=1)
    auto.from_config(config).save_pretrained(tmp_path)
    model = aimdo.offload(empty(tmp_path, auto, dtype=torch.bfloat16), checkpoint=tmp_path)
    assert_same(model, auto.from_pretrained(tmp_path, dtype=torch.bfloat16))
    model = empty(tmp_path, auto, dtype=torch.float16)
    with pytest.raises(aimdo.CheckpointError, match=r"float32, such as .*wo\.weight"):
        aimdo.offload(model, checkpoint=tmp_path)
    model.encoder.block[0].layer[1].DenseReluDense.wo.float()
    aimdo.offload(model, checkpoint=tmp_path)
    assert_same(model, auto.from_pretrained(tmp_path, dtype=torch.float16))


class Denoiser(diffusers.ModelMixin, diffusers.ConfigMixin):
    _keep_in_fp32_modules = ["time"]  # noqa: RUF012

    @diffusers.configuration_utils.register_to_config
    def __init__(self, width=128):
        super().__init__()
        self.time, self.timed = torch.nn.Linear(width, width), torch.nn.Linear(width, width)


def test_diffusers_prefers_shards_and_keeps_whole_names_in_float32(card, tmp_path):
    Denoiser().save_pretrained(tmp_path)
    Denoiser().save_pretrained(tmp_path, max_shard_size="70KB")
    assert (tmp_path / "diffusion_pytorch_model.safetensors").exists()
    with accelerate.init_empty_weights():
        model = Denoiser().bfloat16()
    with pytest.raises(aimdo.CheckpointError, match="keeps 2 of its tensors in float32"):
        aimdo.offload(model, checkpoint=tmp_path)
    model.time.float()
    aimdo.offload(model, checkpoint=tmp_path)
    assert_same(model, Denoiser.from_pretrained(tmp_path, torch_dtype=torch.bfloat16))


def test_transformers_prefers_the_single_file(card, tmp_path, caplog):
    llama().save_pretrained(tmp_path, max_shard_size="200KB")
    safetensors.torch.save_file(llama().state_dict(), tmp_path / "model.safetensors")
    model = aimdo.offload(empty(tmp_path), checkpoint=tmp_path)
    assert_same(model, CausalLM.from_pretrained(tmp_path))
    assert "holds both" in caplog.text
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(aimdo.CheckpointError, match="adapter"):
        aimdo.offload(empty(tmp_path), checkpoint=tmp_path)


def test_fused_experts_get_no_advice_to_tie(card, tmp_path):
    config = transformers.MixtralConfig(**SIZES, num_local_experts=2)
    CausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(aimdo.CheckpointError, match="renames or fuses") as caught:
        aimdo.offload(empty(tmp_path), checkpoint=tmp_path)
    assert "tie_weights" not in str(caught.value)


@pytest.mark.parametrize("from_checkpoint", [False, True])
def test_model_can_be_saved_into_its_own_folder(card, tmp_path, from_checkpoint):
    plain, path = llama(), tmp_path / "model.safetensors"
    plain.save_pretrained(tmp_path)
    if from_checkpoint:
        model = aimdo.offload(empty(tmp_path), checkpoint=tmp_path)
    else:
        model = aimdo.offload(CausalLM.from_pretrained(tmp_path))
    state = model.state_dict()
    with path.open("wb") as file:
        file.write(safetensors.torch.save(state))
    assert_same(CausalLM.from_pretrained(tmp_path), plain)
    model.save_pretrained(tmp_path)
    assert_same(CausalLM.from_pretrained(tmp_path), plain)
    assert_same(model, plain)
