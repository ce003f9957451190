"""Limits a GPU, on our own pool or on PyTorch's caching allocator."""
