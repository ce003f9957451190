"""Writes the page that sets the paper's figures beside ours."""

from paper_trace import MIB, outcomes

_ALEXNET = {
    "a buffer per tensor": (2189.437, ""),
    "liveness": (1489.355, ""),
    "offload": (1132.155, ""),
    "speed-centric": (993.018, 14),
    "memory-centric": (886.23, 23),
    "cost-aware": (886.23, 17),
}
_BATCHES = {
    "AlexNet": (1408, 1792),
    "VGG-16": (80, 224),
    "Inception v4": (64, 240),
    "ResNet-50": (128, 384),
    "ResNet-101": (80, 256),
    "ResNet-152": (48, 176),
}
_POOL_GAINS = {"AlexNet": 1.12, "ResNet-50": 1.53, "ResNet-152": 1.77}

_PAGE = """\
# The paper's results, and ours

Wang et al., "SuperNeurons: Dynamic GPU Memory Management for Training Deep Neural Networks", PPoPP 2018,
ran on a 12 GB K40c. Our **measured** figures are from a CPU and torch {torch}, and peaks are
the kernel's, for the whole process. Our **simulated** ones are from the product's own simulator.
`make paper` measures everything again and rewrites this page, in about an hour.

## AlexNet at batch 200 (simulated)

The trace has the paper's tensor sizes and dependencies, and counts activations and their gradients only.
Times come from a model of the K40c: 2 TFLOP/s, 200 GB/s of memory bandwidth and an 8 GB/s link.

{alexnet}

The floor is what the largest single op needs, and here that is the first LRN layer's backward. It uses four
tensors of 221.6 MiB each: the layer's input, its output and their two gradients. The paper adds up all
four, which makes 886.2 MiB. But the layer writes one gradient over the other, so only three are in memory
at once, and our floor is 664.7 MiB.

## The peak as each technique is added (measured)

The same network and batch in PyTorch, with its weights, gradients and the interpreter. Each technique
runs at the smallest budget that its report predicts.

{techniques}

The largest single op is `{op}`, which needs {op_mib} MiB at once. The other {rest_mib} MiB of our lowest
peak are the interpreter, PyTorch's code, and tensors too small to page. PyTorch builds LRN from several
ops, each of which saves its inputs, so these peaks are above the trace's. Without paging the floor is in
LRN's backward, whose operands are all in use, so recomputation can't lower it.

## The largest batch and the deepest network (measured)

One step with SGD in 1.5 GiB, which keeps the search short on a CPU. Checkpointing wraps each block.
The peers' figures are within 4% of their limit. Ours is the largest that was tried and trained.

{largest}

The depth is for batch 2, with the paper's stages of 6, 32, n and 6 blocks. Ours stops at the paper's
deepest network, {depth_ratio:.1f} times plain PyTorch's depth; with paging, the disk is the limit.
The paper's ratio, at batch 16, is 3.24.

## Thousands of layers (measured)

With momentum SGD, and built inside the budget. ResNet-2500 has 10.3 GiB of weights, gradients and momentum,
and trains for two steps. ResNet-1919 takes one. The paper ran both in 12 GB.

{very_deep}

## The heap pool (measured)

Step time without the pool over step time with it, inside an ample budget: the mean of five steps taken in
turn, at batch 32 for AlexNet and 8 for the ResNets. The paper compares its pool with CUDA's allocator.

{pool}

## The tensor cache (measured)

MiB that AlexNet writes out in a step, in 1.5 GiB with offload alone. Eager offload copies every activation
that autograd saves. The paper moves 2.56 to 9.50 GB eagerly, and with its cache nothing until 0.88 GB at
its largest batch.

{traffic}

## Convolution workspaces (measured)

One convolution, forward and backward, with `exact=False`: 64 channels, 3×3, on 32 × 160 × 160. Its results
take 400 MiB. Each speed is the mean of five steps taken in turn. The paper's AlexNet goes from 203 to 240
images a second as its pool grows from 3 to 5 GB. On a CPU, slices of the batch cost little,
so the rise is small.

{workspaces}
"""


def table(headings, rows):
    lines = [headings, ["---", *["--:"] * (len(headings) - 1)], *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _alexnet():
    rows = []
    for name, outcome in outcomes().items():
        peak, replays = _ALEXNET.get(name, ("", ""))
        milliseconds = "" if name == "offload" else f"{1000 * outcome.seconds:.0f}"  # its copies are instant
        rows.append(
            [name, peak, f"{outcome.peak_bytes / MIB:.3f}", replays, outcome.replayed_ops, milliseconds]
        )
    return table(["", "paper, MiB", "ours, MiB", "paper's replays", "our replays", "ms"], rows)


def write_page(path, figures):
    techniques, depths = figures["techniques"], figures["deepest"]
    largest = [[name, *ours, *_BATCHES[name]] for name, ours in figures["widest"].items()]
    very_deep = [
        [
            name,
            size,
            f"{peak / MIB:.0f}",
            {True: "yes", False: "no", None: "not compared"}[is_same],
        ]
        for name, size, peak, is_same in figures["very_deep"]
    ]
    text = _PAGE.format(
        **figures["setting"],
        alexnet=_alexnet(),
        techniques=table(
            ["", "peak, MiB"], [[name, peak // MIB] for name, peak in techniques["peaks"].items()]
        ),
        op=techniques["op"],
        op_mib=techniques["op_bytes"] // MIB,
        rest_mib=(min(techniques["peaks"].values()) - techniques["op_bytes"]) // MIB,
        largest=table(
            ["", "plain PyTorch", "checkpointing", "ours", "paper: best peer", "paper"],
            [*largest, ["ResNet depth", *depths, 592, 1920]],
        ),
        depth_ratio=depths[2] / depths[0],
        very_deep=table(["", "budget", "peak, MiB", "same bits"], very_deep),
        pool=table(
            ["", "ours", "paper"],
            [[name, f"{gain:.2f}", _POOL_GAINS[name]] for name, gain in figures["pool"].items()],
        ),
        traffic=table(
            ["batch", "eager", "tensor cache"],
            [[batch, eager // MIB, ours // MIB] for batch, eager, ours in figures["traffic"]],
        ),
        workspaces=table(
            ["MiB to spare", "images a second"],
            [[spare, f"{speed:.1f}"] for spare, speed in figures["workspaces"]],
        ),
    )
    path.write_text(text)
