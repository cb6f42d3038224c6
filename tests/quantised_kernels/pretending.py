"""The real Triton over a driver that only records, so that kernels compile, load and launch."""

from unittest.mock import MagicMock

import torch
import triton

from aimdo_kernels import _support
from aimdo_kernels._runtime import calls, targets


def pretend(name):
    """From here on the CPU's tensors are on a GPU of that name. Returns its driver."""
    driver, target = MagicMock(), targets.Target(name)
    driver.get_current_target.return_value = _support.triton_target(target)
    driver.get_current_device.return_value = 0
    driver.get_current_stream.return_value = 77
    driver.utils.get_device_properties.return_value = {"max_shared_mem": 64 << 10}
    driver.utils.load_binary.return_value = ("module", "function", 32, 0, 1024)
    triton.runtime.driver.set_active(driver)
    calls.DEVICE_TYPE, torch.cuda.current_device = "cpu", int
    targets.target_of, targets.devices = lambda device: target, lambda: [torch.device("cpu")]
    return driver


def check_the_second_launch(driver, launch):
    """It is ours, by a call that is private to Triton. It must pass what Triton's own did."""
    launcher = driver.launcher_cls.return_value
    launcher.reset_mock()
    launch()
    launch()
    own, ours = (call.args for call in launcher.call_args_list)
    assert ours[6:9] == (None, None, None)  # a profiler's hooks
    addresses = [each.data_ptr() if torch.is_tensor(each) else each for each in own[9:]]
    assert (*ours[:6], *ours[9:]) == (*own[:6], *addresses), (ours, own)
