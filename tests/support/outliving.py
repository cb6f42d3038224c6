"""What becomes of a tensor whose VBAR has gone."""

import pytest
import torch


def assert_cut_off(tensor, value):
    """On a GPU it raises. torch cannot do that for the simulator's, which keep their values."""
    if tensor.is_cpu:
        assert (tensor == value).all()
        assert (tensor.add_(1) == value + 1).all()
        return
    for use in (tensor.sum, tensor.cpu, tensor.zero_, lambda: tensor[1:].clone()):
        with pytest.raises(RuntimeError, match="closed or collected"):
            use()
    torch.cuda.synchronize()  # which would raise had a kernel touched it
