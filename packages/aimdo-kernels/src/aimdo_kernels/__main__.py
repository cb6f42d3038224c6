"""`python -m aimdo_kernels` checks each operation on the current GPU, and times it."""

import argparse
import sys
from importlib.util import find_spec

SIZE_NAMES = ("small", "flux", "llama", "llama-decode")


def _in_us(gpu: float, host: float) -> str:
    return f"{gpu * 1e6:.1f}/{host * 1e6:.0f}"


def _run(names: list[str], sizes: list[str]) -> int:
    import torch

    from ._check import cases, checking, timing
    from ._ops.gemm import NAMES as PRODUCTS
    from ._runtime.calls import DEVICE_TYPE

    device, failures = torch.empty(0, device=DEVICE_TYPE).device, 0
    copy_rate = timing.copy_rate(device)
    print(f"A copy reads and writes {copy_rate / 1e9:.0f} GB/s.")
    print("Times are microseconds on the GPU/on the host. A percentage is of a copy's rate.")
    for size in sizes:
        print(f"\n{size}: {cases.SIZES[size]}")
        for name in names:
            for case in cases.cases_of(name, cases.SIZES[size], device):
                outcome = checking.check(case)
                if outcome.ok is False:
                    failures += 1
                    print(f"{case.label:38} FAILED: {outcome.detail}", flush=True)
                    continue
                ours, size_bytes, peers = timing.measure(case, device)
                share = "" if name in PRODUCTS else f"{size_bytes / ours.gpu / copy_rate:.0%}"
                times = "".join(f"{peer} {_in_us(*each)}, " for peer, each in peers.items())
                print(f"{case.label:38}{_in_us(*ours):>9} {share:>4}  {times}{outcome.detail}")
    print(f"\n{failures} failed." if failures else "\nNone failed.")
    return 1 if failures else 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m aimdo_kernels", description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZE_NAMES, default=["flux"])
    parser.add_argument("--only", default="", metavar="TEXT", help="names that contain this")
    options = parser.parse_args()
    if not find_spec("torch"):
        sys.exit("aimdo's kernels need torch: see pytorch.org")
    from ._support import support

    if reason := support().reason:
        sys.exit(f"aimdo's kernels cannot run here, because {reason}")
    if not (names := [name for name in support().operations if options.only in name]):
        parser.error(f"no operation has {options.only!r} in its name")
    print(f"aimdo's kernels on {' and '.join(support().targets)}.")
    return _run(names, options.sizes)


if __name__ == "__main__":
    sys.exit(main())
