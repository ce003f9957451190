"""Fine-tunes the pretrained distilgpt2 on Python's standard library, inside a budget.

    pip install ".[examples]"
    python examples/finetune_distilgpt2.py --budget 3GiB

Only the `with` line and the report are superneurons'.
"""

import argparse
import inspect

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import superneurons

MODEL = "distilbert/distilgpt2"

parser = argparse.ArgumentParser(description="Fine-tune distilgpt2 inside a memory budget.")
parser.add_argument("--budget", default="3GiB")
parser.add_argument("--steps", type=int, default=10)
arguments = parser.parse_args()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(MODEL).to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
text = inspect.getsource(argparse)
tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids[0]
windows = tokens.unfold(0, 512, 512)

with superneurons.budget(arguments.budget) as run:
    for step in range(arguments.steps):
        batch = windows[torch.randint(len(windows), (2,))].to(device)
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.3f}")

print(run.report())
