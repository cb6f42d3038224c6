"""Our lack of device memory, in the form that programs written for torch recognise."""

import torch

from aimdo_core.base.errors import ExhaustedError

# torch's own opening. accelerate and Lightning look for it before they try a smaller batch.
OPENING = f"{'HIP' if torch.version.hip else 'CUDA'} out of memory."


class DeviceExhaustedError(ExhaustedError, torch.OutOfMemoryError):
    """The device has no room, although everything evictable was evicted."""
