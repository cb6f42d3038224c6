import triton
import triton.language as tl


@triton.jit
def negate(tensor, BLOCK: tl.constexpr):
    at = tensor + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(at, -tl.load(at))
