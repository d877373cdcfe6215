"""The LightningModule that trains a ResNet under any rule."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor
from torch.nn import functional
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torchmetrics import MeanMetric
from typing_extensions import override

from lightning_interventions.execution.fused_norm import FusedNormRelu
from lightning_interventions.execution.graph import GraphedLoss
from lightning_interventions.execution.heap import keep_freed_memory
from lightning_interventions.execution.kernels import compile_kernel
from lightning_interventions.execution.path import ExecutionPath
from lightning_interventions.layers.feedback import forward_parameters
from lightning_interventions.rules.base import rule_of

from .resnet import ResNet

RATE_DROPS = (0.5, 0.75)


@dataclass(frozen=True)
class Recipe:
    """SGD whose rate falls tenfold after half and after three quarters of the epochs."""

    epochs: int = 200
    lr: float = 0.1
    momentum: float = 0.9
    weight_decay: float = 1e-4
    hidden_lr_scale: float = 1.0
    """The rate of every layer but the head, as a multiple of `lr`."""


class Classifier(LightningModule):
    """Trains `network`, which `convert` has given a rule, by cross-entropy."""

    def __init__(self, network: ResNet, recipe: Recipe) -> None:
        super().__init__()
        self.network = network
        self.recipe = recipe
        self.path = ExecutionPath()
        self.objective: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = self._plain_objective
        self.loss_evaluations = 0
        # Checking for NaN would make every step wait for the GPU, and would hide a divergence.
        self.train_loss = MeanMetric(nan_strategy="disable")
        self.train_accuracy = MeanMetric(nan_strategy="disable")

    def use(self, path: ExecutionPath, batch_size: int) -> None:
        """Execute on `path` from now on. Call it before the optimizer exists."""
        self.path = path
        self.network.to(memory_format=path.memory_format)
        compiler = partial(compile_kernel, batch_size=batch_size, memory_format=path.memory_format)
        self.network.fuse(FusedNormRelu(compiler) if path.compiled else None)
        rule_of(self.network).compile(compiler if path.compiled else None)
        self.objective = GraphedLoss(self.network) if path.cuda_graph else self._plain_objective
        if path.channels_last:  # the CPU's tuned path
            keep_freed_memory()

    @override
    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    def to_memory_format(self, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """The batch in the path's memory layout. `contiguous` would leave a grey image's ambiguous."""
        images, labels = batch
        return torch.empty_like(images, memory_format=self.path.memory_format).copy_(images), labels

    @override
    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        images, labels = self.to_memory_format(batch)
        loss, logits = self.objective(images, labels)
        self.loss_evaluations += 1
        self.train_loss.update(loss.detach().expand(len(labels)))
        self.train_accuracy.update((logits.argmax(1) == labels).float())
        return loss

    @override
    def on_train_epoch_start(self) -> None:
        self.log("lr", self.trainer.optimizers[0].param_groups[-1]["lr"], sync_dist=True)

    @override
    def on_train_epoch_end(self) -> None:
        self.log("train/loss", self.train_loss, prog_bar=True)
        self.log("train/accuracy", self.train_accuracy, prog_bar=True)

    @override
    def test_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        images, labels = self.to_memory_format(batch)
        loss, logits = self._plain_objective(images, labels)
        accuracy = (logits.argmax(1) == labels).float().mean()
        self.log_dict({"test/loss": loss, "test/accuracy": accuracy}, batch_size=len(labels), sync_dist=True)

    @override
    def configure_optimizers(self) -> Any:
        recipe, head = self.recipe, list(self.network.head.parameters())
        hidden = [p for name, p in self.network.named_parameters() if not name.startswith("head.")]
        groups: list[dict[str, Any]] = [{"params": hidden, "lr": recipe.lr * recipe.hidden_lr_scale}, {"params": head}]
        optimizer = torch.optim.SGD(
            groups,
            lr=recipe.lr,
            momentum=recipe.momentum,
            weight_decay=recipe.weight_decay,
            fused=self.path.fused_optimizer or None,
        )
        drops = [math.ceil(share * recipe.epochs) for share in RATE_DROPS]
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda e: 0.1 ** sum(e >= d for d in drops))]

    @override
    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        """The norm leaves the twins out, so that every rule is clipped alike."""
        if gradient_clip_val:
            gradients = [p.grad for p in forward_parameters(self.network).values() if p.grad is not None]
            clip_grads_with_norm_(self.parameters(), gradient_clip_val, get_total_norm(gradients))

    def _plain_objective(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.network(images)
        return functional.cross_entropy(logits, labels), logits
