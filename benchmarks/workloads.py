"""The models and batches that figures are quoted for. All but the U-Net are Hugging Face's, unmodified."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import transformers
from torch import nn


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    batch: dict[str, torch.Tensor]
    blocks: list[nn.Module]
    """What checkpointing would wrap."""

    def loss(self) -> torch.Tensor:
        output = self.model(**self.batch)
        return getattr(output, "loss", output)


def resnet50(scale: int) -> Workload:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    images, labels = torch.randn(32 * scale, 3, 224, 224), torch.randint(1000, (32 * scale,))
    blocks = [block for stage in model.resnet.encoder.stages for block in stage.layers]
    return Workload(model, {"pixel_values": images, "labels": labels}, [model.resnet.embedder, *blocks])


def _tokens(model: nn.Module, batch_size: int, length: int) -> dict[str, torch.Tensor]:
    tokens = torch.randint(model.config.vocab_size, (batch_size, length))
    return {"input_ids": tokens, "labels": tokens}


def gpt2(scale: int) -> Workload:
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
    return Workload(model, _tokens(model, 2 * scale, 512), list(model.transformer.h))


def llama(scale: int) -> Workload:
    config = transformers.LlamaConfig(
        num_hidden_layers=12,
        hidden_size=512,
        intermediate_size=1408,
        num_attention_heads=8,
        num_key_value_heads=4,
        vocab_size=4096,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    return Workload(model, _tokens(model, 4 * scale, 768), list(model.model.layers))


def _double_convolution(before: int, after: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU(inplace=True)),
        *(nn.Conv2d(after, after, 3, padding=1, bias=False), nn.BatchNorm2d(after), nn.ReLU(inplace=True)),
    )


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128, 256), classes: int = 4) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_double_convolution, (3, *widths), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.up = nn.ModuleList(_double_convolution(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        skips = []
        for block in self.down[:-1]:
            skips.append(block(hidden))
            hidden = F.max_pool2d(skips[-1], 2)
        hidden = self.down[-1](hidden)
        for grow, block in zip(self.grow, self.up, strict=True):
            hidden = block(torch.cat([skips.pop(), grow(hidden)], 1))
        return F.cross_entropy(self.head(hidden), labels)


def unet(scale: int) -> Workload:
    model = UNet()
    batch = {
        "hidden": torch.randn(12 * scale, 3, 256, 256),
        "labels": torch.randint(4, (12 * scale, 256, 256)),
    }
    return Workload(model, batch, [*model.down, *model.up])


WORKLOADS: dict[str, Callable[[int], Workload]] = {
    "resnet50": resnet50,
    "gpt2": gpt2,
    "llama": llama,
    "unet": unet,
}
