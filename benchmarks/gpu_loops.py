"""Training loops at a GPU's scale, on unmodified Hugging Face models with random weights."""

import contextlib
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import model_gpu

Shape = tuple[int, int]
"""A batch's size, and its length in tokens or its side in pixels."""


@dataclass(frozen=True)
class Loop:
    build: Callable[[], torch.nn.Module]
    shape: Callable[[int], Shape]
    """Of each step's batch."""
    steps: int = 12
    validation: Callable[[int], Shape | None] = lambda step: None
    """Of the batch that is evaluated after each step, if any."""
    accumulation: int = 1
    autocast: torch.dtype | None = None
    """With float16, the loss is scaled and the gradients are clipped."""
    reads_loss: bool = False

    def loss(self, model: torch.nn.Module, shape: Shape) -> torch.Tensor:
        batch, side = shape
        if model.main_input_name == "pixel_values":
            inputs = torch.randn(batch, 3, side, side, device="cuda")
            labels = torch.randint(model.config.num_labels, (batch,), device="cuda")
        else:
            inputs = labels = torch.randint(model.config.vocab_size, (batch, side), device="cuda")
        with torch.autocast("cuda", self.autocast) if self.autocast else contextlib.nullcontext():
            return model(**{model.main_input_name: inputs}, labels=labels).loss


def loss_in_chunks(model: torch.nn.Module, shape: Shape, chunk_tokens: int = 4096) -> torch.Tensor:
    """What people write by hand when a language model's logits don't fit."""
    tokens = torch.randint(model.config.vocab_size, shape, device="cuda")
    hidden = model.get_decoder()(input_ids=tokens).last_hidden_state[:, :-1].flatten(0, 1)

    def chunk_loss(rows: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return cross_entropy(model.lm_head(rows).float(), labels, reduction="sum")

    chunks = zip(hidden.split(chunk_tokens), tokens[:, 1:].flatten().split(chunk_tokens), strict=True)
    return sum(checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in chunks) / len(hidden)


def _language_model(config: transformers.PretrainedConfig, dtype: torch.dtype) -> torch.nn.Module:
    if model_gpu.is_active():
        # Timed kernels compute nothing, so the test for packed sequences would read noise.
        transformers.masking_utils.find_packed_sequence_indices = lambda *_: None
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def llama(width: int = 2048, layers: int = 16, vocabulary: int = 128256) -> torch.nn.Module:
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size={2048: 8192, 4096: 14336}[width],
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=vocabulary,
        tie_word_embeddings=width == 2048,
        use_cache=False,
    )
    return _language_model(config, torch.bfloat16)


def llama_7b() -> torch.nn.Module:
    return _language_model(transformers.LlamaConfig(use_cache=False), torch.bfloat16)


def llama_70b() -> torch.nn.Module:
    config = transformers.LlamaConfig(
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
        vocab_size=128256,
        use_cache=False,
    )
    return _language_model(config, torch.bfloat16)


def qwen3_small() -> torch.nn.Module:
    config = transformers.Qwen3Config(
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return _language_model(config, torch.bfloat16)


def qwen3_8b() -> torch.nn.Module:
    config = transformers.Qwen3Config(
        hidden_size=4096,
        intermediate_size=12288,
        num_hidden_layers=36,
        num_key_value_heads=8,
        use_cache=False,
    )
    return _language_model(config, torch.bfloat16)


def with_lora(build: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    import peft

    return peft.get_peft_model(build(), peft.LoraConfig(r=16, target_modules="all-linear"))


def gpt2_large() -> torch.nn.Module:
    config = transformers.GPT2Config(n_embd=1280, n_layer=36, n_head=20, use_cache=False)
    return _language_model(config, torch.float32)


def wide_bert() -> torch.nn.Module:
    config = transformers.BertConfig(
        hidden_size=2048, num_hidden_layers=10, num_attention_heads=16, intermediate_size=8192
    )
    with torch.device("cuda"):
        return transformers.BertForMaskedLM(config)


def resnet50() -> torch.nn.Module:
    with torch.device("cuda"):
        return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))


def vit_large() -> torch.nn.Module:
    config = transformers.ViTConfig(
        hidden_size=1024,
        num_hidden_layers=24,
        num_attention_heads=16,
        intermediate_size=4096,
        num_labels=1000,
    )
    with torch.device("cuda"):
        return transformers.ViTForImageClassification(config)


def _varying_length(step: int) -> Shape:
    return 2, 4096 - 733 * step % 2048


def _varying_shape(step: int) -> Shape:
    choices = random.Random(step)
    return (4, 4096) if step == 9 else (choices.randint(2, 4), choices.randrange(1500, 3300))


_small_vocabulary = partial(llama, vocabulary=32000)

LOOPS = {
    "llama-1b": Loop(llama, lambda step: (2, 4096)),
    "llama-8b-lora": Loop(partial(with_lora, partial(llama, 4096, 32)), lambda step: (1, 4096)),
    "qwen3-0.6b": Loop(qwen3_small, lambda step: (4, 1024)),
    "llama-7b-lora": Loop(partial(with_lora, llama_7b), lambda step: (1, 2048)),
    "varying-lengths": Loop(llama, _varying_length, steps=20),
    "varying-lengths-read": Loop(llama, _varying_length, steps=20, reads_loss=True),
    "llama-8b": Loop(partial(llama, 4096, 32), lambda step: (2, 4096)),
    "llama-1b-long": Loop(partial(with_lora, llama), lambda step: (1, 65536)),
    "vit-large": Loop(vit_large, lambda step: (96, 224), autocast=torch.bfloat16),
    "varying-batches": Loop(_small_vocabulary, _varying_shape, steps=24),
    "validation": Loop(
        _small_vocabulary,
        lambda step: (4, 3072),
        steps=16,
        validation=lambda step: (8, 4096) if step % 3 == 2 else None,
    ),
    "late-surprises": Loop(
        _small_vocabulary,
        lambda step: (4, 4096) if step == 12 else (1, 2048),
        steps=24,
        validation=lambda step: (8, 4096) if step in (9, 15, 21) else None,
    ),
    "lora": Loop(partial(with_lora, llama), lambda step: (2, 4096)),
    "accumulation": Loop(llama, lambda step: (2, 4096), steps=18, accumulation=3),
    "autocast": Loop(gpt2_large, lambda step: (12, 1024), autocast=torch.bfloat16),
    "masked-autocast": Loop(wide_bert, lambda step: (40, 448), autocast=torch.bfloat16),
    "scaled": Loop(gpt2_large, lambda step: (4, 1024), autocast=torch.float16),
    "resnet": Loop(resnet50, lambda step: (128, 224)),
}
