"""Every change made to PyTorch, and its undoing."""
