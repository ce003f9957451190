"""A model of a GPU that runs under PyTorch's CUDA build on any Linux machine. See docs/model-gpu.md.

Importing this package doesn't import torch.
"""

from model_gpu._environment import environment
from model_gpu._installation import why_unavailable
from model_gpu._running import Counts, counts, is_active, is_computing, limit_pinning, now, prepare_torch

__all__ = [
    "Counts",
    "counts",
    "environment",
    "is_active",
    "is_computing",
    "limit_pinning",
    "now",
    "prepare_torch",
    "why_unavailable",
]
