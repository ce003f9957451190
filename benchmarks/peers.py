"""The other ways to save memory, each applied to a workload's blocks."""

import contextlib
from collections.abc import Callable
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from workloads import WORKLOADS, Workload

aten = torch.ops.aten
DEAR_OPS = [
    aten.convolution.default,
    aten.mm.default,
    aten.addmm.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
]


def _checkpoint(workload: Workload, **options: object) -> None:
    for block in workload.blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, **options)


def _compile(workload: Workload, share: float) -> None:
    # Imported here, so that the other contenders' peaks don't include the compiler.
    import torch._dynamo.config
    import torch._functorch.config

    torch._functorch.config.activation_memory_budget = share
    torch._dynamo.config.recompile_limit = 64
    for block in workload.blocks:
        block.compile(dynamic=False)


PEERS: dict[str, Callable[[Workload], None]] = {
    "plain": lambda workload: None,
    "checkpoint": _checkpoint,
    "selective": partial(_checkpoint, context_fn=partial(create_selective_checkpoint_contexts, DEAR_OPS)),
    "compile": partial(_compile, share=0.3),
    "save_on_cpu": lambda workload: None,
}


class Trainee:
    """Forward and backward, with the gradients already allocated."""

    def __init__(self, model: str, peer: str, device: torch.device, scale: int) -> None:
        torch.manual_seed(0)
        with device:
            self._workload = WORKLOADS[model](scale)
        self.model = self._workload.model.train()
        for weight in self.model.parameters():
            weight.grad = torch.zeros_like(weight)
        PEERS[peer](self._workload)
        self._saves_on_cpu = peer == "save_on_cpu"

    def step(self) -> torch.Tensor:
        self.model.zero_grad(set_to_none=False)
        with torch.autograd.graph.save_on_cpu(True) if self._saves_on_cpu else contextlib.nullcontext():
            loss = self._workload.loss()
        loss.backward()
        return loss.detach()
