"""An Accelerate loop.

superneurons run --budget 1GiB examples/with_accelerate.py
"""

import torch
from accelerate import Accelerator
from small_gpt2 import BATCH, make_dataset, make_model, print_digest

accelerator = Accelerator(gradient_accumulation_steps=2)
model = make_model().train()
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(make_dataset(3), BATCH)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
print_digest(model.parameters())
