"""One job in a plain loop, or "with=" Accelerate, Lightning or Trainer."""

import os
import sys
import tempfile

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

given = {word.partition("=")[0]: word.partition("=")[2] for word in sys.argv[1:]}
ranks, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
pieces = int(given.get("pieces", 1))
size = 8 // ranks // pieces


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(12, 32), nn.Tanh()), nn.Linear(32, 4)

    def forward(self, x, labels):
        logits = self.head(self.body(x))
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


torch.manual_seed(0)
samples = [{"x": torch.randn(12), "labels": torch.randint(4, ())} for _ in range(48)]
model = Net()
optimizer = torch.optim.SGD(model.parameters(), 0.1, float(given.get("momentum", 0.9)))
if given.get("with") == "accelerate":
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=pieces)
    model, optimizer, batches = accelerator.prepare(model, optimizer, DataLoader(samples, size))
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
elif given.get("with") == "lightning":
    import lightning

    class Parts(lightning.LightningModule):
        """It calls the model's parts, and never the model."""

        def __init__(self):
            super().__init__()
            self.body, self.head = model.body, model.head

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.head(self.body(batch["x"])), batch["labels"])

        def configure_optimizers(self):
            return optimizer

    quiet = {"barebones": True, "accelerator": "cpu", "max_epochs": 1}
    trainer = lightning.Trainer(devices=ranks, accumulate_grad_batches=pieces, **quiet)
    trainer.fit(Parts(), DataLoader(samples, size, sampler=DistributedSampler(samples, ranks, rank, shuffle=False)))
elif given.get("with") == "transformers.trainer":
    from transformers import Trainer, TrainingArguments

    with tempfile.TemporaryDirectory() as folder:
        options = {"gradient_accumulation_steps": pieces, "use_cpu": True, "report_to": [], "save_strategy": "no"}
        arguments = TrainingArguments(folder, per_device_train_batch_size=size, **options)
        Trainer(model, arguments, train_dataset=samples, optimizers=(optimizer, None)).train()
else:
    for batch in DataLoader(samples, size):
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()
