"""DDP or FSDP2, with accumulation and a budget for each rank.

torchrun --nproc-per-node 2 -m superneurons run --budget 1GiB examples/distributed.py ddp
"""

import contextlib
import os
import sys

import torch
import torch.distributed as dist
from small_gpt2 import BATCH, make_dataset, make_model, print_digest
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

is_sharded = sys.argv[1:] == ["fsdp"]
has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpus else torch.device("cpu")
dist.init_process_group("nccl" if has_gpus else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

model = make_model().to(device).train()
if is_sharded:
    mesh = dist.init_device_mesh(device.type, (ranks,))
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
else:
    model.spare_head = torch.nn.Linear(64, 2, device=device)  # never called
    model = DistributedDataParallel(model, find_unused_parameters=True)
optimizer = torch.optim.AdamW(model.parameters())

for step, batch in enumerate(torch.utils.data.DataLoader(make_dataset(3 * ranks)[rank::ranks], BATCH)):
    only_accumulates = step == 1
    with model.no_sync() if only_accumulates and not is_sharded else contextlib.nullcontext():
        model(**{name: tensor.to(device) for name, tensor in batch.items()}).loss.backward()
    if not only_accumulates:
        optimizer.step()
        optimizer.zero_grad()

print_digest(weight.full_tensor() if is_sharded else weight for weight in model.parameters())
dist.destroy_process_group()
