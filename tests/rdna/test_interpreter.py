"""The interpreter fails kernels that are wrong, and passes their twins that are right."""

import pytest
import torch
import triton
import triton.language as tl

from .interpreter.state import Fault
from .interpreter.waves import Kernel

pytestmark = pytest.mark.slow

COUNT = tl.constexpr(128)  # an element for each lane of four waves

DESCRIPTOR = """
    s_endpgm
    .amdhsa_kernel by_hand
    .amdhsa_kernarg_size 8
    .amdhsa_private_segment_fixed_size 0
    .amdhsa_user_sgpr_count 2
    .amdhsa_user_sgpr_dispatch_ptr 0
    .amdhsa_user_sgpr_queue_ptr 0
    .amdhsa_system_sgpr_workgroup_id_x 0
    .amdhsa_system_sgpr_workgroup_id_y 0
    .amdhsa_system_sgpr_workgroup_id_z 0
    .offset: 0
    .size: 8
"""
# s[4:7] describe the argument as a buffer, as Triton does.
PROLOGUE = """
    s_load_b64 s[4:5], s[0:1], 0x0
    s_mov_b32 s6, 0x7ffffffe
    s_mov_b32 s7, 0x31027000
    v_mov_b32_e32 v1, 7
"""


@triton.jit
def copy(source, target, count):
    at = tl.arange(0, COUNT)
    tl.store(target + at, tl.load(source + at, at < count), at < count)


@triton.jit
def reverse(between, target, WAITS: tl.constexpr):
    at = tl.arange(0, COUNT)
    tl.store(between + at, at)
    if WAITS:
        tl.debug_barrier()
    tl.store(target + at, tl.load(between + COUNT - 1 - at))


def run_assembly(*lines):
    """One wave, with a tensor of 32 words and 16 bytes of shared memory."""
    words = torch.zeros(32, dtype=torch.int32)
    kernel = Kernel(PROLOGUE + "\n".join(lines) + DESCRIPTOR, wave_count=1, shared_bytes=16)
    kernel.launch((1, 1, 1), [words.data_ptr()], [(words.data_ptr(), words.nbytes)])
    return words


@pytest.mark.parametrize(("sizes", "access"), [((99, 100), "load"), ((100, 99), "store")])
def test_access_one_element_past_a_tensor_fails(gpu, sizes, access):
    source, target = torch.arange(128)[: sizes[0]], torch.zeros(128, dtype=torch.int64)[: sizes[1]]
    copy[1,](source, target, 99)
    assert torch.equal(target[:99], source[:99])
    with pytest.raises(Fault, match=f"_{access}_.*out of bounds"):
        copy[1,](source, target, 100)


@pytest.mark.parametrize("order", [iter, reversed])
@pytest.mark.parametrize("waits", [True, False])
def test_missing_barrier_gives_a_wrong_result(gpu, waits, order):
    gpu.wave_order = order
    between, target = torch.empty(2, COUNT.value, dtype=torch.int32)
    reverse[1,](between, target, waits)
    assert (target.tolist() == list(reversed(range(COUNT.value)))) == waits


@pytest.mark.parametrize(
    "store", ["buffer_store_b32 v1, v2, s[4:7], 0 offen offset:8", "ds_store_b32 v2, v1 offset:8"]
)
def test_offset_that_wraps_fails(store):
    assert run_assembly("v_mov_b32_e32 v2, 4", store)[3] == (7 if "buffer" in store else 0)
    with pytest.raises(Fault, match="wraps at 32 bits"):
        run_assembly("v_mov_b32_e32 v2, -4", store)


@pytest.mark.parametrize(
    "access",
    [
        "ds_load_b32 v1, v2 offset:13",
        "scratch_load_b32 v1, v2, off",
        "global_load_b32 v1, v2, s[4:5] offset:-1",
        "global_atomic_add_u32 v2, v1, s[4:5] offset:128",
        "s_load_b64 s[8:9], s[4:5], 0x7c",
    ],
)
def test_access_outside_any_kind_of_memory_fails(access):
    with pytest.raises(Fault, match="out of bounds"):
        run_assembly("v_mov_b32_e32 v2, 0", access)


def test_register_that_was_never_written_holds_noise():
    store = "global_store_b32 v0, v9, s[4:5]"
    assert len(run_assembly("v_lshlrev_b32_e32 v0, 2, v0", store).unique()) == 32


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("v_sin_f32_e32 v1, v1", "v_sin_f32_e32"),
        ("s_wqm_b32 s8, s8", "s_wqm_b32"),
        ("ds_add_u32 v0, v1", "ds_add_u32"),
        ("v_add_f32_e64 v1, v1, v1 div:2", "the modifier div"),
    ],
)
def test_unknown_instruction_fails_by_name(line, name):
    with pytest.raises(Fault, match=f"does not know {name}"):
        run_assembly(line)
