"""Changes an `nn.Module` to use offloaded tensors, and back."""
