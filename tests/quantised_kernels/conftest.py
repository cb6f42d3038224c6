import os
import sys
from unittest.mock import Mock

import pytest
import torch

from aimdo_core.torch_compat.plain_tensors import elements_spanned, storage_at

collect_ignore = [] if os.getenv("TRITONS") else ["test_tritons.py"]  # see ci/test-tritons
# They could not run, and take long to import.
if not os.getenv("TRITON_INTERPRET") and os.environ["AIMDO_BACKEND"] == "sim":
    collect_ignore += ["test_back_end.py", "test_fallbacks.py"]
    collect_ignore += ["test_launch_cache.py", "test_operations.py"]


@pytest.fixture(autouse=True)
def nothing_withdrawn():
    """Or a broken kernel would pass, with the reference in its place."""
    yield
    if withdrawing := sys.modules.get("aimdo_kernels._runtime.withdrawing"):
        withdrawn = withdrawing.withdrawn.copy()
        withdrawing.withdrawn.clear()
        assert withdrawn == {}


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


@pytest.fixture
def repeatable(device, in_bounds, monkeypatch):
    """With an empty launch cache. An interpreted launch returns what a compiled one does."""
    from triton.runtime import interpreter

    from aimdo_kernels._runtime import launch_cache

    monkeypatch.setattr(launch_cache, "cache", {})
    stock_call = interpreter.GridExecutor.__call__

    def call(executor, *args, **kwargs):
        forms = [each.to("meta") if torch.is_tensor(each) else None for each in args]
        spans = [torch.is_tensor(t) and elements_spanned(t.shape, t.stride()) for t in args]

        def tensor_at(address, form, span):
            storage = storage_at(address, span * form.element_size(), device)
            return torch.empty(0, dtype=form.dtype).set_(storage)

        def run(programs, *given):
            executor.grid, triples = (programs,), zip(given[8:], forms, spans, strict=True)
            stock_call(executor, *(tensor_at(*t) if t[2] else t[0] for t in triples), **kwargs)

        stock_call(executor, *args, **kwargs)
        return Mock(run=run, function=None, packed_metadata=None)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", call)
