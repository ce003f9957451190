"""A Lightning module and trainer.

superneurons run --budget 1GiB examples/with_lightning.py
"""

import lightning
import torch
from small_gpt2 import BATCH, make_dataset, make_model, print_digest


class LanguageModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model().train()

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


module = LanguageModel()
trainer = lightning.Trainer(
    max_epochs=1, devices=1, logger=False, enable_checkpointing=False, gradient_clip_val=1
)
trainer.fit(module, torch.utils.data.DataLoader(make_dataset(3), BATCH))
print_digest(module.parameters())
