"""Runs the operators on PyTorch's tensors. It is imported at the first of them, or by `gatefuse.torch`."""
