"""Says early if a step's tensors cannot fit in VRAM and RAM together."""

from torch import Tensor

from aimdo_core.base.errors import ExhaustedError, warn_once
from aimdo_core.base.sizes import format_size
from aimdo_core.device.device import Device
from aimdo_core.tensor.offloaded import OffloadedTensor

from .training import training_on

# Each parameter, with the state that its optimiser has yet to make for it.
Needs = list[tuple[Tensor, int]]


def _complaint(device: Device, needs: Needs) -> str | None:
    trained = [each for each, _ in needs if each.requires_grad]
    weights = {each._weight for each in trained if isinstance(each, OffloadedTensor)}
    weight_bytes = sum(each.size for each in weights if not each.source.takes_ram)
    gradient_bytes = sum(each.nbytes for each in trained if each.grad is None)
    state_bytes = sum(size for _, size in needs)
    if not (weight_bytes or state_bytes):
        return None
    room, limits = training_on(device).room, device.limits
    vram_bytes = max(room.measure().in_all, 0)
    ram_bytes = max(device.library.aimdo_ram_room_for_program(), 0)
    setting, limit = limits.on_spilling()
    lockable_bytes = max(limit - room.transfers.ram_bytes(), 0)
    must_lock = limits.spill and not device.traits().is_paged  # or else the system pages VRAM
    if weight_bytes + gradient_bytes + state_bytes > vram_bytes + ram_bytes:
        room_is = f"VRAM has {format_size(vram_bytes)} left and RAM {format_size(ram_bytes)}"
        remedy = "free some RAM"
    elif gradient_bytes + state_bytes > vram_bytes + lockable_bytes and must_lock:
        room_is = (
            f"VRAM has {format_size(vram_bytes)} left, and {setting} lets "
            f"{format_size(lockable_bytes)} of the last two be in RAM"
        )
        remedy = f"raise {setting}"
    else:
        return None
    return (
        f"training needs {format_size(weight_bytes)} more for the weights that it writes, "
        f"{format_size(gradient_bytes)} for gradients and {format_size(state_bytes)} for the "
        f"optimiser's state, but {room_is}: {remedy}, train fewer parameters, or choose an "
        "optimiser with less state"
    )


def warn_if_too_large(device: Device, needs: Needs) -> None:
    """As the optimiser is made, when some of its parameters may never get a gradient."""
    if complaint := _complaint(device, needs):
        warn_once(complaint)


def check(device: Device, needs: Needs) -> None:
    """As a step begins, and so before any weight has changed."""
    if complaint := _complaint(device, needs):
        raise ExhaustedError(complaint)
