"""What the other examples share: a small GPT-2 that reads bytes, and some text that every machine has."""

import argparse
import hashlib
import inspect

import torch
from transformers import GPT2Config, GPT2LMHeadModel

LENGTH, BATCH = 512, 6


def make_model():
    torch.manual_seed(0)
    config = GPT2Config(n_layer=6, n_embd=64, n_head=4, vocab_size=256, bos_token_id=0, eos_token_id=0)
    config.use_cache = False
    return GPT2LMHeadModel(config)


def make_dataset(batches):
    text = torch.tensor(list(inspect.getsource(argparse).encode()))
    return [{"input_ids": row, "labels": row} for row in text.unfold(0, LENGTH, LENGTH)[: batches * BATCH]]


def print_digest(weights):
    """The same digest means the same bits."""
    digest = hashlib.sha256()
    for weight in weights:
        digest.update(weight.detach().cpu().numpy())
    print(f"weights {digest.hexdigest()[:16]}\n", end="", flush=True)
