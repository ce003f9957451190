"""Recognizes the warm-up in Hugging Face's `from_pretrained`, which a budget would refuse.

It takes the whole model's memory in one piece and frees it again, only so that later requests are quick.
"""

from types import FrameType


def is_warming_up(frame: FrameType) -> bool:
    """Says whether this is that function. Transformers and Diffusers have one, which drops its tensor."""
    return frame.f_code.co_name.endswith("caching_allocator_warmup")
