"""What the model GPU lacks: Inductor, Triton, cuDNN, NCCL and the driver's own habits."""

import io
import warnings

import pytest
import torch
from fresh import in_fresh_process
from gpu_budgets import MIB, chain, check_in_budget, start_afresh
from harness import needs_cuda
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import model_gpu
import superneurons
from superneurons._memory.paging import pages

pytestmark = [needs_cuda, pytest.mark.skipif(model_gpu.is_active(), reason="needs a real card")]

WIDTH = 1024


def _blocks(count=12):
    """Each has 8 MiB of weights."""
    return nn.Sequential(
        *(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
            for _ in range(count)
        )
    )


def _train(model, shape=(2048, WIDTH), forward=None):
    optimizer, losses = torch.optim.AdamW(model.parameters(), fused=True), []
    for _ in range(8):
        loss = (forward or model)(torch.randn(shape)).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def _evicted_bytes(report):
    return report.offloaded_bytes + report.page_written_bytes


@pytest.mark.parametrize(("is_whole", "spare_mib"), [(False, 500), (False, 250), (True, 800)])
def test_a_compiled_model_trains(is_whole, spare_mib):
    def program():
        model = _blocks()
        for part in [model] if is_whole else model:
            part.compile()
        return _train(model, (4096 if is_whole else 2048, WIDTH))

    assert _evicted_bytes(check_in_budget(program, spare_mib))


def test_a_compiled_model_under_autocast_has_its_weights_paged():
    def program():
        model = _blocks(24)
        for part in model:
            part.compile()
        return _train(model, (512, WIDTH), torch.autocast("cuda", torch.bfloat16)(model))

    assert check_in_budget(program, 250).page_read_bytes


def _train_with_graphs():
    def program():
        model = nn.Sequential(_blocks(2), _blocks(12))
        model[0].compile(mode="reduce-overhead")
        result = _train(model, (4096, WIDTH))
        torch.compiler.reset()  # It frees the graphs.
        return result

    return check_in_budget(program, 1100)


def test_a_part_that_is_compiled_into_graphs_trains_beside_one_that_evicts():
    report = in_fresh_process(_train_with_graphs)
    assert _evicted_bytes(report) or report.recomputed_ops


def test_a_compiled_model_with_paged_weights_evaluates():
    def program():
        model = _blocks(24)
        model.compile()
        with torch.no_grad():
            return [model(torch.randn(2048, WIDTH)).cpu() for _ in range(3)]

    assert check_in_budget(program, 150).page_written_bytes


def test_triton_kernels_read_and_write_paged_tensors():
    import triton
    import triton.language as tl

    globals()["tl"] = tl  # Triton looks for a kernel's names among the module's.

    @triton.jit
    def add_scaled(target, source, factor, count: tl.constexpr):
        places = tl.program_id(0) * count + tl.arange(0, count)
        tl.store(target + places, tl.load(target + places) + factor * tl.load(source + places))

    def program():
        model = _blocks()
        weights = [weight for weight in model.parameters() if weight.dim() == 2]
        averages = [torch.zeros_like(weight) for weight in weights]

        def forward(inputs):
            for average, weight in zip(averages, weights, strict=True):
                add_scaled[(WIDTH,)](average, weight, 0.1, WIDTH)
            return model(inputs)

        return _train(model, forward=forward), [average.cpu() for average in averages]

    assert check_in_budget(program, 350).page_read_bytes


def test_slabs_that_another_thread_pins_keep_the_bits():
    """Two gibibytes are away at once, and from the first on each slab is pinned ahead."""

    def program():
        first = torch.randn(8 * MIB, requires_grad=True)
        chain(first, 80).sum().backward()
        return first.grad

    assert check_in_budget(program, 400, techniques=["offload"]).offloaded_bytes > 2048 * MIB


def _convolutions():
    layers = [(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()) for _ in range(12)]
    return _train(nn.Sequential(*(part for layer in layers for part in layer)), (16, 64, 64, 64))


def test_cudnn_keeps_its_bits(either_path):
    report = check_in_budget(_convolutions, 300)
    assert report.offloaded_bytes or report.recomputed_ops


def _search_for_algorithms(budget_bytes):
    torch.backends.cudnn.benchmark = True
    with warnings.catch_warnings(), superneurons.budget(budget_bytes) as run, torch.device("cuda"):
        warnings.simplefilter("error", RuntimeWarning)
        losses, _ = _convolutions()
    return losses, torch.cuda.max_memory_reserved(), run.report()


def test_cudnns_search_for_algorithms_stays_in_the_budget():
    """Its choice rests on timings, so plain PyTorch doesn't repeat its own bits."""
    losses, peak_bytes, report = in_fresh_process(_search_for_algorithms, 350 * MIB)
    assert losses[-1] < losses[0]
    assert peak_bytes <= 350 * MIB
    assert report.offloaded_bytes or report.recomputed_ops


class _Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, inputs):
        heads = self.projection(inputs).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads, dropout_p=0.1, is_causal=True)
        return inputs + mixed.transpose(1, 2).flatten(2)


@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_fused_attention_with_dropout_keeps_its_bits(kernel):
    """Its sequences fit in one tile, since backward adds the tiles of longer ones in any order."""

    def program():
        model = nn.Sequential(*(_Attention() for _ in range(12))).bfloat16()
        with sdpa_kernel(getattr(SDPBackend, kernel)):
            return _train(model, (128, 64, WIDTH), lambda inputs: model(inputs.bfloat16()))

    assert _evicted_bytes(check_in_budget(program, 500))


def _train_on_one_rank(wrapper, store):
    from torch.distributed.fsdp import fully_shard

    def program():
        model = _blocks()
        if wrapper == "ddp":
            return _train(nn.parallel.DistributedDataParallel(model), (4096, WIDTH))
        for part in (*model, model):
            fully_shard(part)
        return _train(model, (4096, WIDTH))[0], [each.full_tensor().cpu() for each in model.parameters()]

    torch.cuda.set_device(0)
    torch.distributed.init_process_group("nccl", f"file://{store}", world_size=1, rank=0)
    try:
        return check_in_budget(program, 800)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_nccl_with_one_rank(wrapper, tmp_path):
    report = in_fresh_process(_train_on_one_rank, wrapper, tmp_path / "store")
    assert _evicted_bytes(report) or report.recomputed_ops


ODD_OPERANDS = {
    "none": lambda tensor: tensor,
    "dtype": torch.Tensor.double,
    "strides": torch.Tensor.t,
    "gaps": lambda tensor: tensor.repeat(1, 2)[:, ::2],
    "shape": lambda tensor: tensor[0],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("oddity", ODD_OPERANDS)
def test_foreach_ops_on_paged_lists_keep_their_kernel(oddity, dtype):
    """One odd tensor keeps a whole list off the fused kernel, which the parts of a split list could take."""

    def program():
        first, second, third, *_ballast = (
            [torch.rand(WIDTH, WIDTH, dtype=dtype) + 1 for _ in range(4)] for _ in range(24)
        )
        second[-1] = ODD_OPERANDS[oddity](second[-1])
        torch._foreach_addcdiv_(first, second, third, 0.3)
        torch._foreach_addcmul_(first, second, third, 0.3)
        torch._foreach_add_(first, second, alpha=0.3)
        torch._foreach_div_(second, 0.7)
        return [each.cpu() for each in (*first, *second, *torch._foreach_norm(second))]

    assert check_in_budget(program, 100).page_read_bytes


def _saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


READS = {
    "to the host": lambda tensor: tensor.cpu(),
    "clone": lambda tensor: tensor.clone().cpu(),
    "save": _saved_and_loaded,
    "items": lambda tensor: torch.tensor([row.tolist() for row in tensor]),
    "product": lambda tensor: (tensor @ torch.eye(WIDTH, device="cuda")).cpu(),
    "from the host": lambda tensor: tensor.copy_(tensor.cpu()).mul(1).cpu(),
}


def test_pytorchs_copies_can_be_made_to_infer_their_direction(gpu_pool):
    from superneurons._backends.cuda import _pool

    assert _pool.infer_directions()


@pytest.mark.parametrize("name", READS)
def test_a_paged_tensor_is_read_after_the_budget(name):
    values = torch.randn(32, WIDTH, WIDTH)
    with superneurons.budget(start_afresh() + 100 * MIB):
        tensors = [each.cuda() for each in values]
    paged = [number for number, each in enumerate(tensors) if pages.is_out(each.untyped_storage())]
    assert torch.equal(READS[name](tensors[paged[0]]), values[paged[0]])
