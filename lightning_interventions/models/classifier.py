"""The LightningModule that trains any network under any rule."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.hooks import RemovableHandle
from typing_extensions import override

from lightning_interventions.execution.graph import GraphedLoss
from lightning_interventions.execution.graphed_optimizer import GraphedOptimizer
from lightning_interventions.execution.path import ExecutionPath
from lightning_interventions.layers.kinds import is_layer
from lightning_interventions.layers.outputs import find_outputs
from lightning_interventions.reproducibility.preserve import preserve_state
from lightning_interventions.rules.base import rule_of
from lightning_interventions.rules.saved_state import is_built_in
from lightning_interventions.rules.step import StepRule, training_step

from .execution import use_path
from .recipe import Recipe
from .running_mean import RunningMean


class Classifier(LightningModule):
    """The LightningModule of `train.py`. It trains a network by cross-entropy, under the network's learning rule.

    Validation and the test run in fp32 whatever the Trainer's precision, as a prediction does.

    Args:
        network: a module that returns a score for each class, and that `convert` has given a rule.
        recipe: the optimizer's settings, and the number of epochs that its schedule spans.

    Examples:
        >>> from lightning_interventions.models import ResNet
        >>> from lightning_interventions.rules import convert
        >>> classifier = Classifier(convert(ResNet(depth=8), "kp"), Recipe(epochs=30, lr=0.03))
        >>> classifier(torch.randn(2, 3, 8, 8)).shape
        torch.Size([2, 10])
    """

    def __init__(self, network: nn.Module, recipe: Recipe) -> None:
        super().__init__()
        self.network = network
        self.recipe = recipe
        self.heads = _find_heads(network)
        self.path = ExecutionPath()
        self.objective: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = self._plain_objective
        self.loss_evaluations = 0
        """How often the last training step computed the network's output. A rule may do so more than once."""
        self._evaluations_in_first_pass = 1
        self._trial_state: set[str] = set()
        """What a user's rule began to save in `calibrate`. It serves the measurements before training."""
        self.has_plain_steps = False
        """Whether each batch's gradients go straight to the optimizer: no callback, clipping, accumulation or DDP."""
        self._graphed_optimizer: GraphedOptimizer | None = None
        self._backward: Callable[[], None] | None = None
        """Stands for the backward pass, if the last training step has already computed the gradients."""
        self.train_loss, self.train_accuracy = RunningMean(), RunningMean()
        self._correct: Any = 0
        self._evaluated = 0

    @property
    def accuracy(self) -> float:
        """That of the latest validation or test, exactly. Lightning averages in float32."""
        return int(self._correct) / max(self._evaluated, 1)

    def calibrate(self, images: Tensor, labels: Tensor, batch_size: int) -> None:
        """Make the first pass, on which a rule sizes and calibrates itself.

        Doing so on the CPU and before `use` gives every device and execution path the same start.
        """
        self.loss_evaluations, rule = 0, rule_of(self.network)
        # Our own rules save only fixed matrices on this pass, which must stay.
        state: Iterable[str] = () if is_built_in(type(rule)) else rule.saved
        before = set(state)
        with preserve_state(self.network), self._counting_evaluations():
            if isinstance(rule, StepRule):
                self._plain_objective(images, labels)[0].backward()
            else:
                loss = functional.cross_entropy(self.network(images.contiguous()), labels, reduction="sum")
                (loss / batch_size).backward()
        self._evaluations_in_first_pass = self.loss_evaluations
        self._trial_state = set(state) - before

    def use(self, path: ExecutionPath, batch_size: int) -> None:
        """Execute on `path` from now on. Call it before the optimizer exists."""
        self.path = path
        use_path(self.network, path, batch_size)
        self.objective = GraphedLoss(self.network) if path.cuda_graph else self._plain_objective

    @override
    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    def to_memory_format(self, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """The batch in the path's memory layout. `contiguous` would leave a grey image's ambiguous."""
        images, labels = batch
        if images.dim() != 4:
            return images, labels
        return torch.empty_like(images, memory_format=self.path.memory_format).copy_(images), labels

    @override
    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        objective = self.objective
        if batch_idx == self.current_epoch == 0 and self._trial_state:
            objective = self._plain_objective  # a replay would skip the Python that makes this state anew
            while self._trial_state:
                rule_of(self.network).saved.pop(self._trial_state.pop(), None)
        images, labels = self.to_memory_format(batch)
        self.loss_evaluations, self._backward = 0, None
        if self._graphed_optimizer and isinstance(objective, GraphedLoss):
            loss, logits, gradients = objective.replay(images, labels)
            self._backward = partial(self._graphed_optimizer.take, gradients)
        else:
            with self._counting_evaluations():
                loss, logits = objective(images, labels)
        if self.path.cuda_graph:  # a replay runs no hook, and repeats the same work at every step
            self.loss_evaluations = self._evaluations_in_first_pass
        self.train_loss.update(loss.detach() * len(labels), len(labels))
        self.train_accuracy.update((logits.argmax(1) == labels).sum(), len(labels))
        return loss

    @override
    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self._backward:
            return self._backward()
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
    def on_validation_epoch_start(self) -> None:
        self._correct = self._evaluated = 0

    on_test_epoch_start = on_validation_epoch_start

    @override
    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        loss, _ = self._evaluate(batch)
        self.log("val/loss", loss, batch_size=len(batch[1]), sync_dist=True, logger=self._is_fitting)

    @override
    def on_validation_epoch_end(self) -> None:
        self.log("val/accuracy", self.accuracy, prog_bar=True, sync_dist=True, logger=self._is_fitting)

    @override
    def test_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        loss, accuracy = self._evaluate(batch)
        self.log_dict({"test/loss": loss, "test/accuracy": accuracy}, batch_size=len(batch[1]), sync_dist=True)

    @override
    def configure_optimizers(self) -> Any:
        head = dict.fromkeys(parameter for layer in self.heads for parameter in layer.parameters())
        hidden = [parameter for parameter in self.network.parameters() if parameter not in head]
        optimizer = self.recipe.build_optimizer(hidden, list(head), self.path.fused_optimizer)
        scheduler = self.recipe.build_scheduler(optimizer, lambda: int(self.trainer.estimated_stepping_batches))
        if self.has_plain_steps and self.path.cuda_graph and isinstance(optimizer, torch.optim.SGD):
            self._graphed_optimizer = GraphedOptimizer(optimizer)
        return [optimizer], [scheduler]

    @property
    def _is_fitting(self) -> bool:
        """A validation after the fit is no point on its curve."""
        return self.trainer.state.fn == "fit"

    def _evaluate(self, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """The batch's mean loss and accuracy."""
        images, labels = self.to_memory_format(batch)
        with torch.autocast(self.device.type, enabled=False):
            scores = self(images)
        is_correct = scores.argmax(1) == labels
        self._correct, self._evaluated = self._correct + is_correct.sum(), self._evaluated + len(labels)
        return functional.cross_entropy(scores, labels), is_correct.float().mean()

    def _counting_evaluations(self) -> RemovableHandle:
        """Whatever way a rule finds to evaluate the loss again, it must pass through the output layer."""

        def count(*_: object) -> None:
            self.loss_evaluations += 1

        return self.heads[-1].register_forward_pre_hook(count)

    def _plain_objective(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return training_step(self.network, images, labels)


def _find_heads(network: nn.Module) -> list[nn.Module]:
    """The layers that give the scores. They learn at the full rate, whatever `hidden_lr_scale` is."""
    if isinstance(head := getattr(network, "head", None), nn.Linear):
        return [head]
    outputs = find_outputs(network).layers
    layers = list(filter(is_layer, network.modules()))
    return [layer for layer in layers if layer in outputs] or layers[-1:] or [network]
