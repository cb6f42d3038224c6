"""An interpreter for the RDNA 2, 3 and 4 assembly that Triton gives to the assembler.

It is stricter than a GPU: registers and shared memory start as noise, and it raises `Fault` for an
access outside the kernel's tensors, an offset that wraps, or an instruction that it does not know.

It cannot show a missing wait, since loads finish at once, nor the last bit of the hardware's
approximations, such as `v_exp_f32`. Division is exact by construction. Waves take turns between
barriers, so a missing barrier shows as a wrong result in one of their two orders.
"""
