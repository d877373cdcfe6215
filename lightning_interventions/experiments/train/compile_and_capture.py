"""Readies the execution path before the first step, and estimates the run's length."""

import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from typing_extensions import override

from lightning_interventions.console import HOUR, duration, logger
from lightning_interventions.data.base import TrainingData
from lightning_interventions.errors import InterventionError
from lightning_interventions.execution.path import ExecutionPath
from lightning_interventions.kernels.interface import CompilationError
from lightning_interventions.layers.feedback import forward_parameters
from lightning_interventions.reproducibility.attributes import preserve_attributes
from lightning_interventions.reproducibility.preserve import preserve_state
from lightning_interventions.rules.base import rule_of

Precision = Callable[[], AbstractContextManager[Any]]
"""Gives the autocast, if any, in which the forward pass runs."""


class CompileAndCapture(Callback):
    """Compiles and captures. If that fails in a new run, it falls back and tells `on_fallback`.

    A resumed run has no `on_fallback`, since another path would give other weights.
    """

    def __init__(
        self, datamodule: TrainingData, is_strict_fp32: bool, on_fallback: Callable[[ExecutionPath], None] | None
    ) -> None:
        self.datamodule = datamodule
        self.is_strict_fp32 = is_strict_fp32
        self.on_fallback = on_fallback

    @override
    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        batch_size = self.datamodule.batch_size // trainer.world_size
        batch = next(iter(self.datamodule.probe_batches(batch_size, pl_module.device)))
        if pl_module.path.compiled or pl_module.path.cpu_kernels:
            logger.info("Compiling: up to half a minute the first time, and a few seconds once cached.")
        chosen, precision = pl_module.path, trainer.precision_plugin.forward_context
        while not self._has_started(pl_module, batch, batch_size, precision):
            pass
        if self.on_fallback and pl_module.path != chosen:
            self.on_fallback(pl_module.path)
        steps = (trainer.max_epochs or 0) * trainer.num_training_batches - trainer.fit_loop.total_batch_idx - 1
        seconds = time_step(pl_module, batch, precision) * steps
        logger.info(f"Estimate  about {duration(seconds)}")
        if seconds > HOUR and pl_module.device.type == "cpu":
            logger.info("For a one-minute run instead: python train.py experiment=quickstart")

    def _has_started(self, pl_module: Any, batch: Any, batch_size: int, precision: Precision) -> bool:
        """Try a step. If compilation or capture fails, turn that off for the next try."""
        try:
            time_step(pl_module, batch, precision)
            if pl_module.path.cuda_graph and (short := self.datamodule.train_count % batch_size):
                time_step(pl_module, tuple(part[:short] for part in batch), precision)  # it has its own graph
            return True
        except RuntimeError as error:
            # Free memory depends on what else runs on the GPU, and the path must not.
            if ran_out_of_memory(error):
                raise torch.OutOfMemoryError(str(error)) from error
            if isinstance(error, CompilationError):
                what, path = "Compilation", replace(pl_module.path, compiled=False)
            elif pl_module.path.cuda_graph:
                what, path = "CUDA graph capture", replace(pl_module.path, cuda_graph=False)
            else:
                raise
            failure = f"{what} failed ({str(error).strip().splitlines()[0]})"
        if self.on_fallback is None:
            raise InterventionError(f"{failure}, and the run must go on as it began: fix that, or add fresh=true.")
        logger.info(f"{failure}; training eagerly instead.")
        # In strict fp32, only our own convolutions gain from channels-last.
        pl_module.use(replace(path, channels_last=path.channels_last and not self.is_strict_fp32), batch_size)
        return False


def ran_out_of_memory(error: BaseException | None) -> bool:
    """A spoilt capture or the compiler raises an error of its own on top, and CUDA's libraries give only words."""
    while error is not None:
        if isinstance(error, torch.OutOfMemoryError) or re.search("out of memory|ALLOC(ATION)?_FAILED", str(error)):
            return True
        error = error.__cause__ or error.__context__
    return False


def time_step(pl_module: Any, batch: Any, precision: Precision = nullcontext) -> float:
    """The seconds of one forward and backward pass, which changes nothing."""
    # A graph that is captured here goes on reading whatever tensors the rule has cached, so those must stay.
    preserve_rule = nullcontext() if pl_module.path.cuda_graph else preserve_attributes(rule_of(pl_module.network))
    batch = pl_module.to_memory_format(batch)
    with preserve_state(pl_module), preserve_rule:
        started = time.perf_counter()
        with precision():
            loss, _ = pl_module.objective(*batch)
        parameters = [p for p in forward_parameters(pl_module).values() if p.requires_grad]
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True)  # a rule may teach only some
        next((each for each in gradients if each is not None), loss).sum().item()  # waits for the GPU
        return time.perf_counter() - started
