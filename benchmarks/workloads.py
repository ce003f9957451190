"""The models and batches that figures are quoted for. All are unmodified Hugging Face classes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers


@dataclass(frozen=True)
class Workload:
    model: torch.nn.Module
    batch: dict[str, torch.Tensor]

    def loss(self) -> torch.Tensor:
        return self.model(**self.batch).loss


def resnet50(scale: int) -> Workload:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    images, labels = torch.randn(32 * scale, 3, 224, 224), torch.randint(1000, (32 * scale,))
    return Workload(model, {"pixel_values": images, "labels": labels})


def _language_model(model: torch.nn.Module, batch_size: int, length: int) -> Workload:
    tokens = torch.randint(model.config.vocab_size, (batch_size, length))
    return Workload(model, {"input_ids": tokens, "labels": tokens})


def gpt2(scale: int) -> Workload:
    return _language_model(transformers.GPT2LMHeadModel(transformers.GPT2Config()), 2 * scale, 512)


def llama(scale: int) -> Workload:
    config = transformers.LlamaConfig(
        num_hidden_layers=12,
        hidden_size=512,
        intermediate_size=1408,
        num_attention_heads=8,
        num_key_value_heads=4,
        vocab_size=4096,
    )
    return _language_model(transformers.LlamaForCausalLM(config), 4 * scale, 768)


WORKLOADS: dict[str, Callable[[int], Workload]] = {"resnet50": resnet50, "gpt2": gpt2, "llama": llama}
