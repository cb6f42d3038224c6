"""Runs a kernel: its workgroups in turn, and in each its waves, from barrier to barrier."""

import ctypes
import itertools

import numpy as np

from .assembly import parse_listing
from .decoding import decode
from .state import EXEC, LANE, LANES, MASK_32, TTMP, VCC, Fault, Memory, Wave, noise

_BRANCHES = {
    "s_branch": lambda wave: True,
    "s_cbranch_scc0": lambda wave: not wave.scc,
    "s_cbranch_scc1": lambda wave: wave.scc,
    "s_cbranch_vccz": lambda wave: not wave.s[VCC],
    "s_cbranch_vccnz": lambda wave: wave.s[VCC],
    "s_cbranch_execz": lambda wave: not wave.s[EXEC],
    "s_cbranch_execnz": lambda wave: wave.s[EXEC],
}
_SCRATCH_DESCRIPTOR = [0, 1 << 31, 0, 0]
# The compiler may widen a load of the last arguments.
_ARGUMENT_SLACK_BYTES = 64


class Kernel:
    def __init__(self, assembly, wave_count, shared_bytes):
        self._lines, self._labels, self._settings, self._places = parse_listing(assembly)
        self._wave_count, self._shared_bytes = wave_count, shared_bytes

    def launch(self, grid, arguments, ranges, order=iter):
        """`arguments` are integers. It may touch only `ranges`, each an address and a size.
        `order` is that in which the waves of a workgroup take their turns."""
        block = self._pack(arguments)
        address = ctypes.addressof(block)
        memory = Memory([*ranges, (address, len(block))])
        for z, y, x in itertools.product(*map(range, reversed(grid))):
            shared = noise(self._shared_bytes)
            running = [
                self._run(self._start_wave(memory, shared, address, (x, y, z), index))
                for index in order(range(self._wave_count))
            ]
            with np.errstate(all="ignore"):
                while running:
                    running = [wave for wave in running if next(wave, False)]

    def _pack(self, arguments):
        """Triton adds arguments for scratch memory of its own, which stay null."""
        block = ctypes.create_string_buffer(self._settings["kernarg_size"] + _ARGUMENT_SLACK_BYTES)
        for value, (offset, size) in zip(arguments, self._places, strict=False):
            block[offset : offset + size] = (value % (1 << 8 * size)).to_bytes(size, "little")
        return block

    def _start_wave(self, memory, shared, arguments_address, group, index):
        """With the registers that the kernel descriptor asks the hardware to set."""
        settings = self._settings
        wave = Wave(memory, shared, settings["private_segment_fixed_size"])
        words = _SCRATCH_DESCRIPTOR * settings.get("user_sgpr_private_segment_buffer", 0)
        words += [0, 0] * (settings["user_sgpr_dispatch_ptr"] + settings["user_sgpr_queue_ptr"])
        words += [arguments_address & MASK_32, arguments_address >> 32]
        words += [0] * (settings["user_sgpr_count"] - len(words))
        for axis, number in zip("xyz", group, strict=True):
            words += [number] * settings[f"system_sgpr_workgroup_id_{axis}"]
        words.append(0)  # the wave's offset in scratch memory
        wave.s[: len(words)] = words
        x, y, z = group
        wave.s[TTMP + 7 : TTMP + 10] = y | z << 16, index << 25, x  # where RDNA 4 has them
        wave.s[EXEC], wave.v[0] = MASK_32, LANES * index + LANE
        return wave

    def _run(self, wave):
        """Yields at each barrier."""
        at = 0
        while (line := self._lines[at]) != "s_endpgm":
            at += 1
            name, _, label = line.partition(" ")
            if name in ("s_barrier", "s_barrier_wait"):
                yield True
            elif name in _BRANCHES:
                at = self._labels[label] if _BRANCHES[name](wave) else at
            else:
                try:
                    decode(line)(wave)
                except (Fault, Exception) as error:
                    raise Fault(f"at `{line}`: {error}") from error
