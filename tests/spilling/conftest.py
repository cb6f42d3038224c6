import pytest
import torch


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def card(card):
    """On a GPU, large enough that a pool's chunks and the pages of tensors do not matter."""
    card.unit *= 1 if card.device.type == "cpu" else 4
    return card
