"""Hashes storages, to tell whether their bytes have changed."""

import sys

import torch
import xxhash
from torch import UntypedStorage

from superneurons._base.storages import as_bytes, host_bytes, unobserved

_HASHED_WORDS = 1 << 19


def fingerprint(storage: UntypedStorage) -> int:
    """Returns a hash of all of a storage's bytes, which is never negative.

    On a GPU, each piece's words are weighted at random and summed, so that only the sums cross the link.
    """
    if storage.device.type == "cpu":
        return xxhash.xxh3_64_intdigest(host_bytes(storage))
    with unobserved():
        data = as_bytes(storage)
        whole_words = len(data) // 4 * 4
        pieces = [*data[:whole_words].view(torch.int32).split(_HASHED_WORDS), data[whole_words:]]
        generator = torch.Generator(data.device).manual_seed(0)
        weights = torch.randint(1 << 62, (max(len(pieces[0]), 4),), generator=generator, device=data.device)
        weights.mul_(2).add_(1)
        sums = torch.stack([(piece * weights[: len(piece)]).sum() for piece in pieces])
        return hash((len(data), *sums.tolist())) & sys.maxsize
