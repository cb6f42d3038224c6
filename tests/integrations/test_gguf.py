"""GGUF's blocks, as the device dequantises them for transformers."""

import gguf
import numpy as np
import pytest
import torch

import aimdo
from aimdo_core.integrations.transformers_gguf import _numpy_format
from aimdo_core.integrations.unread_array import UnreadArray
from aimdo_core.packing import gguf as ours
from aimdo_core.sources.casts import same_values
from formats import QUANTS, llama_gguf, logits
from support.graphs import capturing
from support.models import MIB

KINDS = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")


def load(published):
    return aimdo.load(published.loader, published.path, **published.options())


@torch.no_grad()
def test_model_whose_file_fits_streams_nothing(card, tmp_path):
    published = llama_gguf(tmp_path, QUANTS.Q4_K, dtype=torch.bfloat16)
    expected = logits(published.on_device(card), card.device)
    aimdo.configure(vram_limit="8MiB")
    model, moved = load(published), []
    for _ in range(4):
        assert torch.equal(logits(model, card.device), expected)
        moved.append(aimdo.stats(model).uploaded_bytes)
    assert moved[-1] == moved[-2] < 6 * MIB < aimdo.stats(model).weight_bytes / 2


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [QUANTS.Q4_K, QUANTS.IQ4_NL])
@pytest.mark.parametrize("limit", ["4MiB", "8MiB", None])
@torch.no_grad()
def test_layer_is_dequantised_in_a_graph(card, tmp_path, kind, limit):
    published = llama_gguf(tmp_path, kind)
    plain, x = published.on_device(card), torch.randn(1, 256, device=card.device)
    aimdo.configure(vram_limit=limit)
    model = load(published)

    def run(each):
        return torch.stack([layer.mlp(x) for layer in each.model.layers])

    for _ in range(3):
        logits(model, card.device)
    with capturing(card) as graph:
        result = run(model)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert torch.equal(result, run(plain))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_device_has_a_kernel_for_each_kind(card, kind):
    kernel = ours._kernel(_numpy_format(QUANTS[kind]), card.context)
    assert kernel.cast_to(torch.float32, torch.bfloat16)


@pytest.mark.kernels
@pytest.mark.parametrize("kind", KINDS)
def test_kernel_gives_the_values_of_the_gguf_package(card, kind):
    import triton.language as tl

    from aimdo_core.packing.gguf_kernel import from_blocks

    (values, size), count = gguf.GGML_QUANT_SIZES[QUANTS[kind]], 8
    stored = torch.randint(256, (count * size,), dtype=torch.uint8)
    result = torch.empty(count * values, device=card.device)
    arguments = (len(result) // 16, kind, values, size, tl.float32)
    from_blocks[(1,)](stored.to(card.device), result, *arguments, enable_fp_fusion=False)
    assert same_values(result.cpu(), _numpy_format(QUANTS[kind]).on_host(stored).view(-1))


def written(array):
    array[1] = 5
    array += 1
    return np.copy(array.swapaxes(0, 1))


@pytest.mark.parametrize(
    "use",
    [
        lambda array: array.reshape(2, 3, 2, 4).swapaxes(2, 1).reshape(array.shape),
        lambda array: np.copy(array.reshape(-1, 4)),
        lambda array: array.reshape(24, 2),
        lambda array: array.swapaxes(0, 1),
        lambda array: array.T,
        lambda array: np.log(-array + 100) - 1,
        lambda array: np.concatenate([array, array[: len(array) // 2]], axis=0),
        written,
    ],
)
def test_unread_array_behaves_as_its_values_do(use):
    def read():
        return np.arange(48, dtype=np.float32).reshape(12, 4)

    unread = UnreadArray(None, None, np.arange(12), 4, read)
    assert np.array_equal(np.asarray(use(unread)), use(read()))
