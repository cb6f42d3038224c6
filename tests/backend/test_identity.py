"""What processes call a GPU. drivers/test_hip.py shows how AMD's are told apart."""

from types import SimpleNamespace

import pytest
import torch

from aimdo_core.backend import gpu_runtime


@pytest.mark.no_fake_driver  # a fake driver takes the place of this runtime
def test_amd_gpu_on_windows_has_an_identity(monkeypatch):
    on_bus_3 = SimpleNamespace(uuid="00000000-0300-0000-0000-000000000000")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda ordinal: on_bus_3)
    assert gpu_runtime.TorchGpu().identity(0) == on_bus_3.uuid
