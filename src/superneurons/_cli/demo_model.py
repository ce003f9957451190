"""Defines the demo's model and data: a byte-level transformer that reads Python's standard library."""

import os
import sysconfig
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

LAYERS, WIDTH, HEADS, CONTEXT = 8, 128, 4, 256
_TEXT_BYTES = 2 << 20


def batch_size(device: torch.device) -> int:
    return 256 if device.type == "cuda" else 24


def _read_standard_library() -> Tensor:
    text = bytearray()
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        if len(text) < _TEXT_BYTES:
            text += path.read_bytes()
    return torch.frombuffer(text, dtype=torch.uint8)


class _TransformerBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_in = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.attention_out = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1))
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.attention_in(hidden).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.attention_out(attended.transpose(1, 2).flatten(2))
        return torch.add(hidden, self.mlp(hidden))


class _Transformer(nn.Module):
    def __init__(self, checkpointed: bool) -> None:
        super().__init__()
        self.checkpointed = checkpointed
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH) / 10)
        self.blocks = nn.ModuleList(_TransformerBlock() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: Tensor) -> Tensor:
        hidden = self.embedding(text[:, :-1]) + self.positions
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False) if self.checkpointed else block(hidden)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), text[:, 1:].flatten())


class DemoTrainee:
    def __init__(self, device: torch.device, checkpointed: bool) -> None:
        torch.manual_seed(0)
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        # Otherwise plain PyTorch itself gives other bits on each run.
        torch.use_deterministic_algorithms(device.type == "cuda")
        self._device = device
        self._windows = _read_standard_library().unfold(0, CONTEXT + 1, 1)
        self.model: nn.Module = _Transformer(checkpointed).to(device)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-3)
        # One tiny step makes the gradients and the optimizer's state, and loads the kernels.
        self._train_on(1)

    def step(self) -> Tensor:
        return self._train_on(batch_size(self._device))

    def _train_on(self, windows: int) -> Tensor:
        text = self._windows[torch.randint(len(self._windows), (windows,))].to(self._device, torch.long)
        self._optimizer.zero_grad(set_to_none=False)
        loss: Tensor = self.model(text)
        loss.backward()
        self._optimizer.step()
        return loss.detach()
