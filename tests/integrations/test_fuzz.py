"""Hypothesis feeds each parser that we wrote. It must give a sound result or our own error."""

import json
from contextlib import suppress

import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import aimdo
from aimdo_core.base.sizes import MAX_BYTES, parse_size
from aimdo_core.checkpoint.opening import open_checkpoint
from support.models import save, write_safetensors

pytestmark = pytest.mark.tooling
fuzz = settings(
    max_examples=600,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

TEXT = st.text(st.characters(), max_size=8)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)
SIZE = st.integers(0, 4) | st.sampled_from([-1, 2**31, 2**62, 2**63 - 1, 2**64])
ENTRY = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(["U8", "BF16", "F32", "F4"]) | JSON,
        "shape": st.lists(SIZE, max_size=4) | JSON,
        "data_offsets": st.lists(SIZE, min_size=2, max_size=2) | JSON,
    }
)


def read(path):
    """Its tensors, or None if it is refused."""
    with suppress(aimdo.AimdoError):
        entries = open_checkpoint(aimdo.backend()._library, path).entries
        return {name: entry.read() for name, entry in entries.items()}
    return None


@fuzz
@given(st.dictionaries(TEXT, ENTRY | JSON, max_size=3) | JSON, st.binary(max_size=4))
@example({"a": {"dtype": "U8", "shape": [0, 2**62, 2**62], "data_offsets": [0, 0]}}, b"")
@example({"a": {"dtype": "U8", "shape": [2**62, 2**62, 0], "data_offsets": [0, 0]}}, b"")
def test_any_header(tmp_path, header, data):
    tensors = read(write_safetensors(tmp_path / "fuzzed", header, data))
    assert tensors is None or sum(tensor.nbytes for tensor in tensors.values()) == len(data)


@fuzz
@given(
    st.integers(0, 220),
    st.integers(0, 3),
    st.binary(max_size=3) | st.from_regex(rb"[0-9]", fullmatch=True),
)
def test_damaged_file_is_refused_or_read_as_the_safetensors_package_reads_it(
    tmp_path, at, cut, patch
):
    path = save({"a": torch.arange(6.0).view(2, 3), "b": torch.arange(2)}, tmp_path / "fuzzed")
    whole = path.read_bytes()
    path.write_bytes(whole[:at] + patch + whole[at + cut :])
    ours, theirs = read(path), None
    with suppress(safetensors.SafetensorError):
        theirs = safetensors.torch.load(path.read_bytes())
    if theirs is not None:
        assert ours.keys() == theirs.keys()
        assert all(
            torch.equal(ours[k].view(torch.uint8), theirs[k].view(torch.uint8)) for k in ours
        )


@fuzz
@given(
    st.binary(max_size=20)
    | (
        JSON
        | st.fixed_dictionaries(
            {"weight_map": st.dictionaries(st.just("a") | TEXT, st.just("shard") | TEXT | JSON)}
        )
    ).map(lambda index: json.dumps(index).encode())
)
@example(b'{"weight_map": {"a": "%s"}}' % (b"x" * 5000))
def test_any_index(tmp_path, content):
    save({"a": torch.ones(1)}, tmp_path / "shard")
    (tmp_path / "index.json").write_bytes(content)
    tensors = read(tmp_path / "index.json")
    assert tensors is None or tensors.keys() <= {"a"}


@fuzz
@given(
    st.text() | st.from_regex(r"[-+ ]?\d*\.?\d*(e\d)? ?[kKmMgGtT]?i?[bB]?", fullmatch=True) | JSON
)
def test_any_size(value):
    with suppress(aimdo.AimdoError):
        size = parse_size(value, "size")
        assert type(size) is int
        assert 0 <= size <= MAX_BYTES
