"""Hugging Face Trainer with LoRA, accumulation, evaluation, saving and resuming.

superneurons run --budget 1GiB examples/with_trainer.py
"""

import tempfile

from peft import LoraConfig, get_peft_model
from small_gpt2 import BATCH, make_dataset, make_model, print_digest
from transformers import Trainer, TrainingArguments


def train(folder, steps, resume):
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
    arguments = TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=1,
        save_steps=1,
        dataloader_pin_memory=False,
        report_to=[],
    )
    model = get_peft_model(make_model(), lora)
    Trainer(model, arguments, train_dataset=make_dataset(4), eval_dataset=make_dataset(1)).train(resume)
    return model


with tempfile.TemporaryDirectory() as folder:
    train(folder, steps=1, resume=False)
    print_digest(train(folder, steps=2, resume=True).parameters())
