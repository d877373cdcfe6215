"""The LightningModule that trains a ResNet under any rule."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.hooks import RemovableHandle
from torchmetrics import MeanMetric
from typing_extensions import override

from lightning_interventions.execution.fused_norm import FusedNormRelu
from lightning_interventions.execution.graph import GraphedLoss
from lightning_interventions.execution.kernels import compile_kernel
from lightning_interventions.execution.path import ExecutionPath
from lightning_interventions.kernels.layers import use_kernels
from lightning_interventions.reproducibility.preserve import preserve_state
from lightning_interventions.rules.base import rule_of

from .resnet import ResNet

LR_DROPS = (0.5, 0.75)


@dataclass(frozen=True)
class Recipe:
    """SGD whose learning rate falls tenfold after half and after three quarters of the epochs."""

    epochs: int = 200
    lr: float = 0.1
    momentum: float = 0.9
    weight_decay: float = 1e-4
    hidden_lr_scale: float = 1.0
    """The learning rate of every layer but the head, as a multiple of `lr`."""


class Classifier(LightningModule):
    """The LightningModule of `train.py`. It trains a ResNet by cross-entropy, under the ResNet's learning rule.

    Args:
        network: a ResNet that `convert` has given a rule.
        recipe: the optimizer's settings, and the number of epochs that its schedule spans.

    Example:
        >>> from lightning_interventions.rules import convert
        >>> classifier = Classifier(convert(ResNet(depth=8), "kp"), Recipe(epochs=30, lr=0.03))
        >>> classifier(torch.randn(2, 3, 8, 8)).shape
        torch.Size([2, 10])
    """

    def __init__(self, network: ResNet, recipe: Recipe) -> None:
        super().__init__()
        self.network = network
        self.recipe = recipe
        self.path = ExecutionPath()
        self.objective: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = self._plain_objective
        self.loss_evaluations = 0
        """How often the last training step computed the network's output. A rule may do so more than once."""
        self._evaluations_in_first_pass = 1
        # Checking for NaN would make every step wait for the GPU, and would hide a divergence.
        self.train_loss = MeanMetric(nan_strategy="disable")
        self.train_accuracy = MeanMetric(nan_strategy="disable")

    def calibrate(self, images: Tensor, labels: Tensor, batch_size: int) -> None:
        """Make the first pass, on which a rule sizes and calibrates itself.

        Doing so on the CPU and before `use` gives every device and execution path the same start.
        """
        self.loss_evaluations = 0
        with preserve_state(self.network), self._counting_evaluations():
            loss = functional.cross_entropy(self.network(images.contiguous()), labels, reduction="sum")
            (loss / batch_size).backward()
        self._evaluations_in_first_pass = self.loss_evaluations

    def use(self, path: ExecutionPath, batch_size: int) -> None:
        """Execute on `path` from now on. Call it before the optimizer exists."""
        self.path = path
        self.network.to(memory_format=path.memory_format)
        compiler = partial(compile_kernel, batch_size=batch_size, memory_format=path.memory_format)
        kernels = rule_of(self.network).kernels = path.load_kernels()
        for layer in self.network.modules():
            if isinstance(layer, nn.Conv2d):
                use_kernels(layer, kernels)
        self.network.fuse(kernels.norm_relu if kernels else FusedNormRelu(compiler) if path.compiled else None)
        rule_of(self.network).compile(compiler if path.compiled else None)
        self.objective = GraphedLoss(self.network) if path.cuda_graph else self._plain_objective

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
        self.loss_evaluations = 0
        with self._counting_evaluations():
            loss, logits = self.objective(images, labels)
        if self.path.cuda_graph:  # a replay runs no hook, and repeats the same work at every step
            self.loss_evaluations = self._evaluations_in_first_pass
        self.train_loss.update(loss.detach().expand(len(labels)))
        self.train_accuracy.update((logits.argmax(1) == labels).float())
        return loss

    @override
    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        with self._counting_evaluations():
            super().backward(loss, *args, **kwargs)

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
        drops = [math.ceil(fraction * recipe.epochs) for fraction in LR_DROPS]
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda e: 0.1 ** sum(e >= d for d in drops))]

    def _counting_evaluations(self) -> RemovableHandle:
        """Whatever way a rule finds to evaluate the loss again, it must pass through the output layer."""

        def count(*_: object) -> None:
            self.loss_evaluations += 1

        return self.network.head.register_forward_pre_hook(count)

    def _plain_objective(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.network(images)
        return functional.cross_entropy(logits, labels), logits
