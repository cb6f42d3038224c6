"""Which Triton may compile our kernels for which GPU, and what to say when it fails."""

import functools
import os
import re

import torch

from aimdo_core.base.errors import BackendError

INTERPRETED = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")
# OLDEST goes with torch 2.8. ci/test-tritons compiles with both.
OLDEST, NEWEST_TRIED = (3, 4), (3, 9)
REMEDY = "Triton needs a C compiler, and must be a version that supports this GPU."

# For any NVIDIA target but these, from that Triton on, LLVM ends the process and does not raise.
_NVIDIA_SINCE = {
    **{f"sm_{each}": OLDEST for each in (50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90)},
    **{f"sm_{each}": OLDEST for each in (100, 101, 103, 120, 121)},
    "sm_110": (3, 5),
    "sm_107": (3, 8),
}
# It does so here too, where Triton asks for matrix instructions that the target lacks.
_AMD_ABORTS: dict[tuple[int, ...], tuple[str, ...]] = {(3, 8): ("gfx1010", "gfx1013", "gfx117")}


def triton_version() -> str:
    """The module's, since its distribution has several names."""
    import triton

    return str(triton.__version__)


def target_name(device: torch.device) -> str:
    """Such as sm_90 or gfx1100."""
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return str(properties.gcnArchName).partition(":")[0]
    return f"sm_{properties.major}{properties.minor}"


def _aborts(release: tuple[int, ...], target: str) -> bool:
    if target.startswith("sm_"):
        since = _NVIDIA_SINCE.get(target)
        return release < since if since else release <= NEWEST_TRIED
    return target.startswith(_AMD_ABORTS.get(release, ()))


@functools.cache
def refusal(*targets: str) -> str | None:
    """Why the installed Triton must not be tried, and what to do about it."""
    version = triton_version()
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if release < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        return f"Triton {version} is too old: install the one for your torch, {oldest} or later"
    for target in targets:
        if _aborts(release, target):
            return f"Triton {version} would end the process on {target}: install a later one"
    return None


def require_triton(device: torch.device) -> None:
    if reason := refusal(target_name(device)):
        raise BackendError(reason)


def summary_of(error: BaseException) -> str:
    """One line. Triton wraps an error once for each function, and quotes their source first."""
    while error.__cause__:
        error = error.__cause__
    message = getattr(error, "error_message", None) or str(error)
    return f"{type(error).__name__}: {' '.join(message.split())[:300]}"
