"""Real libraries' tensor subclasses, none of which aimdo knows."""

import copy
import io

import pytest
import torch
from torch import nn

import aimdo
from support.models import MIB, input_for, stack, streaming

pytestmark = pytest.mark.usefixtures("weight_form")


def with_torchao(config_name):
    def quantise(model):
        from torchao import quantization

        quantization.quantize_(model, getattr(quantization, config_name)())

    return quantise


def with_quanto(model):
    from optimum import quanto

    quanto.quantize(model, weights=quanto.qint8)
    quanto.freeze(model)


def with_comfy_kitchen(model):
    from comfy_kitchen.tensor import QuantizedTensor

    for layer in model:
        weight = QuantizedTensor.from_float(layer.weight.data, "TensorCoreFP8Layout")
        layer.weight = nn.Parameter(weight, requires_grad=False)


FORMATS = {
    "torchao_int8": with_torchao("Int8WeightOnlyConfig"),
    "torchao_dynamic": with_torchao("Int8DynamicActivationInt8WeightConfig"),
    "torchao_fp8": with_torchao("Float8WeightOnlyConfig"),
    "quanto": with_quanto,
    "comfy_kitchen": with_comfy_kitchen,
}


def quantised(name, seed=0):
    torch.manual_seed(seed)
    model = stack(24).bfloat16().requires_grad_(False)
    FORMATS[name](model)
    return model


@pytest.mark.parametrize("name", FORMATS)
@torch.no_grad()
def test_inner_tensors_stream_and_the_class_stays(card, name):
    aimdo.configure(vram_limit="4MiB")
    plain, model = quantised(name).to(card.device), aimdo.offload(quantised(name))
    x = input_for(model, card, rows=32).bfloat16()
    with streaming(model):
        for _ in range(3):
            assert torch.equal(model.to(card.device)(x), plain(x))
    assert type(model[0].weight) is type(plain[0].weight)
    assert model[0].weight.device == card.device
    assert (aimdo.stats(model).weight_bytes, aimdo.stats(model).kept_names) == (6 * MIB, ())
    if name.startswith("torchao"):  # the others' plain tensors cannot do both of these either
        assert torch.equal(copy.deepcopy(model)(x), plain(x))
        file = io.BytesIO()
        torch.save(model.state_dict(), file)
        assert b"aimdo" not in file.getvalue()
    for each in (plain, model):
        each.load_state_dict(quantised(name, seed=1).to(card.device).state_dict())
    assert torch.equal(model(x), plain(x))
    assert aimdo.restore(model)[0].weight.device.type == "cpu"
    assert torch.equal(model.to(card.device)(x), plain(x))
