"""The packed form is exact, and small on real weights; and its kernel compiles for each vendor."""

import pytest
import torch
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from aimdo_core.packing import format
from support.models import run_python

pytestmark = pytest.mark.tooling

# Zeros, the least and greatest denormals, infinities, and NaNs with payloads.
SPECIAL = [0, 1, 0x7F, 0x7F7F, 0x7F80, 0x7F81, 0x7FC0, 0x7FFF]
BITS = st.integers(0, 0xFFFF) | st.sampled_from(SPECIAL + [bits | 0x8000 for bits in SPECIAL])


def whole_blocks(tensor):
    raw = tensor.flatten().view(torch.uint8)
    return torch.nn.functional.pad(raw, (0, -len(raw) % format.BLOCK_BYTES))


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(
    st.integers(1, 3000),
    st.integers(-135, 127),
    st.lists(st.tuples(st.integers(0, 2999), st.integers(1, 600), BITS), max_size=6),
    st.integers(1, 4),
)
def test_any_values_come_back_bit_for_bit(count, exponent, runs, piece_blocks):
    values = torch.randn(count, generator=torch.Generator().manual_seed(count)) * 2.0**exponent
    words = values.bfloat16().view(torch.int16)
    for start, length, bits in runs:
        words[start % count :][:length] = bits - (bits >> 15 << 16)
    raw = whole_blocks(words)
    packed, shape = format.pack(raw, 2 * len(raw), piece_blocks)
    unpacked = torch.empty_like(raw)
    format.unpack(packed, shape, unpacked, 5 - piece_blocks)
    assert torch.equal(unpacked, raw)
    assert torch.equal(format.pack(raw, len(packed), 9)[0], packed)
    assert format.pack(raw, len(packed) - 1, piece_blocks) is None


@pytest.mark.hub
def test_real_checkpoint_takes_at_most_11_4_bits_a_weight():
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    weights = [tensor for tensor in load_file(path).values() if tensor.dim() == 2]
    assert {weight.dtype for weight in weights} == {torch.bfloat16}
    size = sum(len(format.pack(whole_blocks(w), w.nbytes, 256)[0]) for w in weights)
    assert 8 * size / sum(weight.numel() for weight in weights) <= 11.4


def test_kernel_equals_the_reference_in_tritons_interpreter():
    script = """if True:
        import torch
        from aimdo_core.packing import format, kernel, unpacking
        raw = unpacking.hard_example()
        (packed, shape), room = format.pack(raw, 2 * len(raw), 99), torch.zeros_like(raw)
        kernel.launcher(shape, packed.data_ptr(), room.data_ptr())
        assert torch.equal(room, raw)
    """
    result = run_python("-c", script, TRITON_INTERPRET="1")
    assert result.returncode == 0, result.stderr


def test_kernel_compiles_for_amd_and_nvidia_and_needs_no_shared_memory(tmp_path):
    script = """if True:
        import triton
        from triton.backends.compiler import GPUTarget
        from aimdo_core.packing import kernel
        types = dict(source="i64", target="i64", blocks="i32", base="i32", ROWS="constexpr")
        constants = {"ROWS": kernel.BLOCKS_PER_PROGRAM}
        source = triton.compiler.ASTSource(kernel.unpack_blocks, types, constants)
        amd = [("hip", name, "hsaco") for name in ("gfx1030", "gfx1100", "gfx1151", "gfx1201")]
        for vendor, name, binary in [*amd, ("cuda", 86, "cubin")]:
            built = triton.compile(source, GPUTarget(vendor, name, 32), kernel.OPTIONS)
            print(name, built.asm[binary][:4], built.metadata.shared)
    """
    result = run_python("-c", script, TRITON_CACHE_DIR=str(tmp_path))
    names = ["gfx1030", "gfx1100", "gfx1151", "gfx1201", "86"]
    assert result.stdout.splitlines() == [rf"{name} b'\x7fELF' 0" for name in names], result.stderr


def test_direct_launch_passes_what_tritons_own_does(tmp_path):
    """That call is private to Triton, so a new version may change it."""
    script = """if True:
        from unittest.mock import MagicMock
        import triton
        from triton.backends.compiler import GPUTarget
        from aimdo_core.packing import format, kernel
        driver, stream, source, target = MagicMock(), 77, 1 << 40, 1 << 41
        driver.get_current_target.return_value = GPUTarget("cuda", 86, 32)
        driver.get_current_device.return_value = 0
        driver.get_current_stream.return_value = stream
        driver.utils.get_device_properties.return_value = {"max_shared_mem": 0}
        driver.utils.load_binary.return_value = ("module", "function", 32, 0, 1024)
        triton.runtime.driver.set_active(driver)
        shape = format.Shape(blocks=9, base=120, size=7000)
        kernel.launcher(shape, source, target)(shape)(source, target, stream)()
        own, ours = (call.args for call in driver.launcher_cls.return_value.call_args_list)
        assert ours == (*own[:6], None, None, None, *own[9:]), (ours, own)  # no profiler's hooks
        assert ours[9:] == (source, target, 9, 120, kernel.BLOCKS_PER_PROGRAM)
        types = list(driver.launcher_cls.call_args.args[0].signature.values())
        assert types == ["i64", "i64", "i32", "i32", "constexpr"], types
    """
    result = run_python("-c", script, TRITON_CACHE_DIR=str(tmp_path))
    assert (result.returncode, result.stderr) == (0, "")
