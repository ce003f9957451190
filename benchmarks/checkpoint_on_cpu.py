"""LoRA on a real pretrained model, on the CPU, in a process that is smaller than the model's weights.

It downloads BART large (Lewis et al., 2019), and runs once plainly and once in a budget, each in a process.
"""

import argparse
import contextlib
import hashlib
import statistics
import subprocess
import sys
import time

import peft
import psutil
import torch
import transformers

import superneurons
from superneurons._backends.host_memory import lifetime_peak_bytes

MODEL, MIB, STEPS = "facebook/bart-large-cnn", 1 << 20, 6


def train(budget: str) -> None:
    torch.manual_seed(0)
    run = None if budget == "plain" else superneurons.budget(budget, device="cpu")
    seconds, written_bytes = [], psutil.Process().io_counters().write_bytes
    with run or contextlib.nullcontext():
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL)
        weight_bytes = sum(each.nbytes for each in model.parameters())
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"])).train()
        trained = [each for each in model.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(trained)
        for _ in range(STEPS):
            started, tokens = time.perf_counter(), torch.randint(4, 50_000, (1, 64))
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            seconds.append(time.perf_counter() - started)
    written_bytes = psutil.Process().io_counters().write_bytes - written_bytes
    peak_bytes = lifetime_peak_bytes()
    digest = hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in trained)).hexdigest()[:12]
    print(
        f"{budget}: weights {weight_bytes // MIB} MiB, peak {peak_bytes // MIB} MiB, "
        f"written {written_bytes // MIB} MiB, step {statistics.mean(seconds[STEPS // 2 :]):.1f} s, "
        f"bits {digest}"
    )
    if run:
        print(f"Of that, {run.report().page_written_bytes // MIB} MiB was paged.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("budgets", nargs="*", default=["plain", "1GiB"])
    budgets = parser.parse_args().budgets
    if len(budgets) == 1:
        train(budgets[0])
        return
    for budget in budgets:
        subprocess.run([sys.executable, __file__, budget], check=True)


if __name__ == "__main__":
    main()
