"""CPU kernels for fused attention, so that it has twins. Their results have the layouts of CUDA's.

Like a real kernel, forward keeps only the log-sum-exp and a seed, and backward works out the rest again.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_OFFSET_STEP = 4


@dataclass
class _Attention:
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    dropout: float
    is_causal: bool
    scale: float | None

    def __post_init__(self) -> None:
        self._factor = self.query.shape[-1] ** -0.5 if self.scale is None else self.scale
        self._group = self.query.shape[1] // self.key.shape[1]
        self._keys, self._values = (
            each.float().repeat_interleave(self._group, 1) for each in (self.key, self.value)
        )

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the output, the log-sum-exp and the seed."""
        scores, seed = self._scores(), torch.tensor(_draw_seed() if self.dropout else 0)
        totals = scores.logsumexp(-1).nan_to_num(neginf=0)
        weights = (scores - totals[..., None]).exp() * self._kept(scores, seed)
        return _heads_inside(weights @ self._values, self.query.dtype), totals, seed

    def backward(self, grad: Tensor, output: Tensor, totals: Tensor, seed: Tensor) -> tuple[Tensor, ...]:
        """Returns the gradients of the query, the key, the value and the scores."""
        grad, weights = grad.float(), (self._scores() - totals[..., None]).exp()
        kept = self._kept(weights, seed)
        scores_grad = weights * (grad @ self._values.mT * kept - (grad * output).sum(-1, keepdim=True))
        query_grad = scores_grad @ self._keys * self._factor
        shared = scores_grad.mT @ self.query.float() * self._factor, (weights * kept).mT @ grad
        grads = query_grad, *(each.unflatten(1, (-1, self._group)).sum(2) for each in shared)
        return *(_heads_inside(each, self.query.dtype) for each in grads), scores_grad

    def _scores(self) -> Tensor:
        scores = self.query.float() @ self._keys.mT * self._factor
        if self.bias is not None:
            scores += self.bias
        if self.is_causal:
            scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
        return scores

    def _kept(self, like: Tensor, seed: Tensor) -> Tensor | float:
        if not self.dropout:
            return 1.0
        generator = torch.Generator().manual_seed(int(seed))
        return torch.empty_like(like).bernoulli_(1 - self.dropout, generator=generator) / (1 - self.dropout)


def _draw_seed() -> int:
    generator = torch.cuda.default_generators[torch.cuda.current_device()].graphsafe_get_state()
    offset = generator.get_offset()
    generator.set_offset(offset + _OFFSET_STEP)
    return hash((generator.initial_seed(), offset)) % (1 << 31)


def _heads_inside(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.transpose(1, 2).to(dtype).contiguous().transpose(1, 2)


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0,
    is_causal: bool = False,
    returns_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[object, ...]:
    output, totals, seed = _Attention(query, key, value, None, dropout, is_causal, scale).forward()
    return output, totals, None, None, query.shape[2], key.shape[2], seed, seed.clone(), query.new_empty(0)


def _flash_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    totals: Tensor,
    *rest: Any,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    *_, dropout, is_causal, seed, _ = rest
    return _Attention(query, key, value, None, dropout, is_causal, scale).backward(
        grad, output, totals, seed
    )[:3]


def _efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    wants_totals: bool,
    dropout: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    output, totals, seed = _Attention(query, key, value, bias, dropout, is_causal, scale).forward()
    return output, totals, seed, seed.clone()


def _efficient_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    output: Tensor,
    totals: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout: float,
    is_wanted: Sequence[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    attention = _Attention(query, key, value, bias, dropout, is_causal, scale)
    *grads, scores_grad = attention.backward(grad, output, totals, seed)
    return *grads, scores_grad.to(query.dtype) if bias is not None and is_wanted[3] else None


ATTENTION_KERNELS: dict[str, Callable[..., object]] = {
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}
