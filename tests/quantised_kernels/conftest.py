import os

import pytest
import torch

from aimdo_core.torch_compat.plain_tensors import elements_spanned

# They could not run, and take long to import.
if not os.getenv("TRITON_INTERPRET") and os.environ["AIMDO_BACKEND"] == "sim":
    collect_ignore = ["test_back_end.py", "test_operations.py"]


@pytest.fixture
def device():
    return torch.device("cpu" if os.getenv("TRITON_INTERPRET") else "cuda:0")


@pytest.fixture
def in_bounds(device, monkeypatch):
    """In the interpreter, fails any access outside the tensors that a kernel was given."""
    if device.type != "cpu":
        return
    import numpy
    from triton.runtime import interpreter

    spans, builder = [], interpreter.InterpreterBuilder
    stock_call = interpreter.GridExecutor.__call__

    def call(executor, *args, **kwargs):
        spans[:] = [
            (each.data_ptr(), elements_spanned(each.shape, each.stride()) * each.element_size())
            for each in args
            if isinstance(each, torch.Tensor)
        ]
        with numpy.errstate(all="ignore"):
            return stock_call(executor, *args, **kwargs)

    def checking(stock, mask_at):
        def access(self, pointers, *args):
            addresses = pointers.data[
                numpy.broadcast_to(args[mask_at].data, pointers.data.shape) != 0
            ]
            inside = [(begin <= addresses) & (addresses < begin + size) for begin, size in spans]
            assert numpy.any(inside, axis=0).all(), "out of bounds"
            return stock(self, pointers, *args)

        return access

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", call)
    monkeypatch.setattr(builder, "create_masked_load", checking(builder.create_masked_load, 0))
    monkeypatch.setattr(builder, "create_masked_store", checking(builder.create_masked_store, 1))
