"""A Lightning project that knows nothing of ours, in either namespace."""

import random
from importlib import import_module

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Accuracy

NAMESPACES = ["pytorch_lightning", "lightning.pytorch"]
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Jittered(Dataset):
    """Its augmentation draws from all three global generators."""

    def __init__(self, size=40):
        generator = torch.Generator().manual_seed(0)
        self.inputs, self.labels = torch.randn(size, 6, generator=generator), torch.arange(size) % 3

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[index] + 0.1 * (torch.randn(6) + random.random() + np.random.rand()), self.labels[index]


def loader(size=40, **options):
    return DataLoader(Jittered(size), batch_size=8, **{"shuffle": True} | options)


def in_order(batches):
    return DataLoader(batches, batch_size=None)


def module(namespace, manual=False):
    class Model(import_module(namespace).LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = not manual
            self.net = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 3))
            self.accuracy = Accuracy("multiclass", num_classes=3)
            self.register_buffer("average", torch.zeros(()))

        def training_step(self, batch, batch_idx):
            inputs, labels = joined(batch)
            logits = self.net(inputs)
            loss = nn.functional.cross_entropy(logits, labels)
            self.accuracy(logits, labels)
            self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True, batch_size=len(labels))
            self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
            if manual:
                self.manual_backward(loss)
                if batch_idx % 2:
                    self.optimizers().step()
                    self.optimizers().zero_grad()
            return loss

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.average.lerp_(outputs["loss"] + torch.rand(()) + torch.utils._pytree.tree_leaves(batch)[0].mean(), 0.1)

        def validation_step(self, batch, batch_idx):
            self.log("val", nn.functional.cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.02)
            if manual:
                return optimizer
            # With a threshold that nothing meets, the plateau cuts the rate at every epoch's end but the first.
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.99)
            self.steps = self.trainer.estimated_stepping_batches  # builds the loader early, as many schedules do
            decay = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.8)
            return [optimizer], [{"scheduler": plateau, "monitor": "loss"}, {"scheduler": decay, "interval": "step"}]

    return Model()


def small_module(namespace="pytorch_lightning", **hyperparameters):
    """It trains several times as fast, and its weights still depend on every batch, draw and validation."""

    class Small(import_module(namespace).LightningModule):
        def __init__(self):
            super().__init__()
            self.hparams.update(hyperparameters)
            self.net = nn.Sequential(nn.Dropout(0.3), nn.Linear(6, 3))

        def training_step(self, batch, batch_idx):
            inputs, labels = joined(batch)
            return nn.functional.cross_entropy(self.net(inputs), labels)

        def on_validation_start(self):
            self.seen = 0.0

        def validation_step(self, batch, batch_idx):
            self.seen += batch[0].mean().item()

        def on_validation_epoch_end(self):
            if not self.trainer.sanity_checking:
                self.net[1].bias.data[0] += 0.01 * self.seen

        def configure_optimizers(self):
            self.steps = self.trainer.estimated_stepping_batches
            return torch.optim.SGD(self.parameters(), getattr(self, "lr", 0.1))

    return Small()


def joined(batch):
    """The inputs and labels of one loader's batch, or of several loaders'."""
    return batch if isinstance(batch[0], torch.Tensor) else map(torch.cat, zip(*batch, strict=True))
