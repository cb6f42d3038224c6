"""torch.compile and CUDA graphs, over offloaded weights."""
