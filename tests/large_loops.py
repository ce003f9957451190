"""Loops on a Llama whose state is larger than the budget. Each returns a digest of what it ends with."""

import contextlib
import hashlib
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

import model_gpu


@dataclass
class Job:
    width: int
    layers: int
    dtype: torch.dtype
    steps: int = 6
    flushes: list[int] = field(default_factory=list)
    """After each step, in all."""

    def model(self, device="cuda"):
        import transformers

        if model_gpu.is_active() and not model_gpu.is_computing():
            # Timed kernels compute nothing, so the test for packed sequences would read noise.
            transformers.masking_utils.find_packed_sequence_indices = lambda *_: None
        sizes = {"hidden_size": self.width, "intermediate_size": 4 * self.width, "vocab_size": 1000}
        config = transformers.LlamaConfig(
            **sizes, num_hidden_layers=self.layers, num_attention_heads=8, use_cache=False
        )
        with torch.device(device):
            return transformers.AutoModelForCausalLM.from_config(config, dtype=self.dtype)

    def loss(self, model):
        tokens = torch.randint(1000, (1, 8), device="cuda")
        return model(input_ids=tokens, labels=tokens).loss

    def train(self, model, step=None, steps=None):
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        self.flushes.clear()
        for _ in range(steps or self.steps):
            (step or self.plain_step)(model, optimizer)
            optimizer.zero_grad()
            self.flushes.append(torch.cuda.memory_stats()["num_alloc_retries"])
        return digest_of(model.state_dict())

    def plain_step(self, model, optimizer):
        self.loss(model).backward()
        optimizer.step()


def digest_of(tensors):
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(tensors[name].cpu().view(torch.uint8).numpy())
    return digest.hexdigest()


def moved_to_the_gpu(job):
    return job.train(job.model("cpu").to("cuda"))


def from_pretrained(job):
    model = job.model("cpu")
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        # It would otherwise look for kernels to download.
        model = type(model).from_pretrained(folder, device_map="cuda", use_kernels=False).train()
    return job.train(model)


def scaled_and_clipped(job):
    scaler = torch.amp.GradScaler()

    def step(model, optimizer):
        with torch.autocast("cuda", torch.float16):
            loss = job.loss(model)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()

    return job.train(job.model().float(), step)


def accumulated(job):
    def step(model, optimizer):
        job.loss(model).backward()
        job.plain_step(model, optimizer)

    return job.train(job.model(), step)


def evaluated_before_backward(job):
    def step(model, optimizer):
        loss = job.loss(model)
        with torch.no_grad():
            baseline = job.loss(model)
        (loss * baseline).backward()
        optimizer.step()

    return job.train(job.model(), step)


def cast_midway(job):
    model = job.model()
    job.train(model, steps=2)
    return job.train(model.to(torch.float32 if job.dtype is torch.bfloat16 else torch.bfloat16))


def saved(job):
    from safetensors.torch import load_file, save_file

    model = job.model()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):

        def step(model, optimizer):
            job.plain_step(model, optimizer)
            if len(job.flushes) == 2:
                torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "all.pt")
                save_file(model.state_dict(), "model.safetensors")

        digest = job.train(model, step)
        stored = torch.load(Path("all.pt"), map_location="cpu", mmap=True)
        moments = {number: each["exp_avg"] for number, each in stored["optimizer"]["state"].items()}
        return digest, *map(digest_of, (stored["model"], moments, load_file("model.safetensors")))


LOOPS = [
    *(moved_to_the_gpu, from_pretrained, scaled_and_clipped, accumulated),
    *(evaluated_before_backward, cast_midway, saved),
]
