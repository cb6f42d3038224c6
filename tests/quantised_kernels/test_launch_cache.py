"""A call that is laid out as an earlier one skips the checks, and must do just the same."""

import gc
import weakref
from unittest.mock import Mock

import pytest
import torch

import aimdo
import aimdo_kernels as kernels
from aimdo_kernels._check import cases
from aimdo_kernels._check.checking import difference
from aimdo_kernels._ops.rowwise import hadamard
from aimdo_kernels._runtime import calls, launch_cache

from .calls import draw_call

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("in_bounds", "repeatable")]

NAMES = [name for name in kernels.__all__ if name != "install"]


@pytest.fixture
def planned(monkeypatch):
    """Counts the launches that are not replays."""
    monkeypatch.setattr(calls.launching, "launch", spy := Mock(wraps=calls.launching.launch))
    return spy


def reversed_values(arguments):
    """With the same layouts, at other addresses."""

    def reverse(tensor):
        bits = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
        return torch.empty_like(bits).copy_(bits.flip(0)).view(tensor.dtype)

    changes = {k: v for k, v in arguments.items() if torch.is_tensor(v) and k != "h"}
    return arguments | {key: reverse(tensor) for key, tensor in changes.items()}


def layouts(result):
    return [each.stride() for each in (result if isinstance(result, tuple) else [result])]


@pytest.mark.parametrize("name", NAMES)
def test_usual_call_is_replayed_to_the_same_result(name, device, planned):
    function = getattr(kernels, name)
    for case in cases.cases_of(name, cases.Size(3, 256, 5), device):
        first, second = (reversed_values(case.arguments) for _ in range(2))
        function(**case.arguments)
        planned.reset_mock()
        result = function(**first)
        assert not planned.called
        launch_cache.cache.clear()
        expected = function(**second)
        assert planned.called
        assert (difference("", result, expected), layouts(result)) == (0, layouts(expected))


@pytest.mark.parametrize("name", NAMES)
def test_odd_call_gives_the_same_a_second_time(name, device):
    for seed in range(2):
        first, second = (draw_call(name, seed, device) for _ in range(2))
        expected, result = (getattr(kernels, name)(**each) for each in (first, second))
        assert (difference("", result, expected), layouts(result)) == (0, layouts(expected))


def test_tensor_given_twice_is_not_taken_for_the_rule(device):
    x, y, z = torch.randn(3, 2, 16, device=device)
    expected = kernels.adaln(x, y, z)
    launch_cache.cache.clear()
    kernels.adaln(x, y, y)
    assert torch.equal(kernels.adaln(x, y, z), expected)


def test_another_matrix_than_hadamards_is_still_refused(device):
    x, h = torch.ones(2, 16, device=device), hadamard(4).to(device)
    kernels.quantize_and_rotate_rowwise(x, h, 4)
    with pytest.raises(aimdo.UsageError, match="Hadamard"):
        kernels.quantize_and_rotate_rowwise(x, -h, 4)


def test_work_in_place_still_tells_autograd_and_refuses_an_overlap(device, planned):
    memory, freqs = torch.randn(64, device=device), torch.randn(1, 2, 1, 4, 2, 2, device=device)
    q, near, k = (memory[start:][:16].view(1, 2, 1, 8) for start in (0, 8, 32))
    for count in (2, 4):
        kernels.apply_rope_(q, k, freqs)
        assert (memory._version, planned.call_count) == (count, 3)  # k's kernel is loaded first
    with pytest.raises(aimdo.UsageError, match="overlap"):
        kernels.apply_rope_(q, near, freqs)


def test_gradients_are_still_refused(device):
    x = torch.ones(2, 16, device=device, requires_grad=True)
    with torch.no_grad():
        kernels.quantize_int8_rowwise(x)
    with pytest.raises(aimdo.UsageError, match="no_grad"):
        kernels.quantize_int8_rowwise(x)


def test_cached_launches_are_few_and_hold_no_tensor(device, monkeypatch):
    monkeypatch.setattr(launch_cache, "MAX_ENTRIES", 2)
    for rows in range(2, 7):
        x = torch.ones(rows, 16, device=device)
        held = [weakref.ref(each) for each in (x, *kernels.quantize_int8_rowwise(x))]
        del x
        gc.collect()
        assert 1 <= len(launch_cache.cache) <= 2
        assert [each() for each in held] == [None] * 3
