"""Runs `superneurons fit` on TRL's trainers, and then trains with its command for the least memory.

The model has SmolLM2's architecture, cut to 4 layers of width 192. It needs TRL: pip install trl
"""

import argparse
import inspect
import re
import shlex
import subprocess
import sys
import tempfile
import time

MODEL, STEPS, TIMED_STEPS = "HuggingFaceTB/SmolLM2-135M", 14, 10
JOBS = {"sft": "SFT", "lora": "SFT with LoRA", "grpo": "GRPO"}


def make_trainer(job: str, folder: str):
    # The process that only starts the others needs none of these.
    import datasets
    import peft
    import torch
    import transformers
    import trl

    transformers.set_seed(0)
    shape = {"hidden_size": 192, "intermediate_size": 512, "num_attention_heads": 3, "num_key_value_heads": 3}
    config = transformers.AutoConfig.from_pretrained(MODEL, num_hidden_layers=4, **shape)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    settings = {"max_steps": STEPS, "per_device_train_batch_size": 4, "gradient_checkpointing": False}
    settings |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    text, starts = inspect.getsource(argparse), range(0, 90_000, 1500)
    if job == "grpo":
        return trl.GRPOTrainer(
            model,
            lambda completions, **_: [float(len(each)) for each in completions],
            trl.GRPOConfig(folder, num_generations=4, max_completion_length=128, **settings),
            train_dataset=datasets.Dataset.from_dict({"prompt": [text[at : at + 200] for at in starts]}),
            processing_class=tokenizer,
        )
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    return trl.SFTTrainer(
        model,
        trl.SFTConfig(folder, max_length=512, **settings),
        train_dataset=datasets.Dataset.from_dict({"text": [text[at : at + 4000] for at in starts]}),
        processing_class=tokenizer,
        peft_config=adapters if job == "lora" else None,
    )


def train(job: str) -> None:
    """Prints the kernel's peak in MiB and the mean of the last steps, on a line that starts with a word."""
    from transformers import TrainerCallback

    from superneurons._backends import host_memory

    ends = []

    class Timer(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(job, folder)
        trainer.add_callback(Timer())
        trainer.train()
    peak_mib = host_memory.lifetime_peak_bytes() >> 20
    print("measured", peak_mib, f"{(ends[-1] - ends[-1 - TIMED_STEPS]) / TIMED_STEPS:.2f}")


def follow_advice(job: str) -> str:
    """Returns a row of the table."""
    fit = [sys.executable, "-m", "superneurons", "fit", __file__, "--train", job]
    advice = subprocess.check_output(fit, text=True)
    command = shlex.split(re.search(r"^  (.* run --budget .*)$", advice, re.MULTILINE)[1])
    budget = command[command.index("--budget") + 1]
    row = next(line for line in advice.splitlines() if line.replace(" ", "").startswith(budget))
    advised_seconds = re.search(r"(\S+) s ", row)[1]
    peak_mib, seconds = re.search(
        r"measured (\S+) (\S+)", subprocess.check_output(command, text=True)
    ).groups()
    return f"| {JOBS[job]} | {budget} | {peak_mib} | {advised_seconds} | {seconds} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", choices=JOBS, help="be the script that is fitted")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    arguments = parser.parse_args()
    if arguments.train:
        return train(arguments.train)
    print("| | Budget | Peak, MiB | `fit`'s step, s | The run's step, s |")
    for job in arguments.jobs:
        print(follow_advice(job), flush=True)


if __name__ == "__main__":
    main()
