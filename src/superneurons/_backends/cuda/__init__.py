"""A GPU, under PyTorch's caching allocator."""
