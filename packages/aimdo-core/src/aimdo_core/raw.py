"""Plain tensors over memory that torch does not own."""

import torch


def storage_at(address: int, size: int, device: torch.device) -> torch.UntypedStorage:
    storage: torch.UntypedStorage = torch._C._construct_storage_from_data_pointer(  # type: ignore[assignment]
        address, device, size
    )
    return storage


def tensor_like(template: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    """A tensor over `storage` that torch cannot tell from a parameter such as `template`."""
    with torch.inference_mode(False):
        base = torch.empty(0, dtype=template.dtype, device=storage.device).set_(storage)
        # matmul chooses its kernel by this flag, which views take from their base.
        base.requires_grad_(template.requires_grad)
        # A view, or autocast would keep a cast copy of every weight.
        with torch.no_grad():
            return base.as_strided(template.shape, template.stride(), template.storage_offset())
