"""Counts a run's costs as they happen, across resumes."""

import gc
import resource
import sys
import time
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from typing_extensions import override

from lightning_interventions.rules.base import rule_of
from lightning_interventions.rules.macs import Macs

from .metrics_file import log_row


class Ledger(Callback):
    def __init__(self, macs: Macs, manifest: dict[str, Any]) -> None:
        self.macs = macs
        self.manifest = manifest
        self.counts = {"batches": 0, "examples": 0, "task_loss_queries": 0, "test_evaluations": 0}
        self.peak_memory = 0
        self._earlier_seconds = 0.0
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._started

    def counters(self, pl_module: Any) -> dict[str, int]:
        macs = {f"macs_{name}": count * self.counts["examples"] for name, count in vars(self.macs).items()}
        return self.counts | macs | rule_of(pl_module.network).counters() | {"peak_memory_bytes": self.peak_memory}

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if pl_module.device.type == "cuda":
            gc.collect()  # an earlier run in this process may still hold memory
            torch.cuda.reset_peak_memory_stats(pl_module.device)

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.counts["batches"] += 1
        self.counts["examples"] += len(batch[1])
        self.counts["task_loss_queries"] += pl_module.loss_evaluations - 1
        pl_module.loss_evaluations = 0
        if trainer.is_last_batch:
            counters = self.counters(pl_module)
            del counters["peak_memory_bytes"]  # it differs between runs that are otherwise the same
            log_row(trainer, "counters", counters)

    @override
    def on_test_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.counts["test_evaluations"] += 1

    @override
    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._measure_memory()

    @override
    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self._measure_memory()

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["run"] = self.manifest

    @override
    def state_dict(self) -> dict[str, Any]:
        self._measure_memory()
        return {"counts": self.counts, "seconds": self.seconds, "peak_memory": self.peak_memory}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.counts = dict(state_dict["counts"])
        self._earlier_seconds, self.peak_memory = state_dict["seconds"], state_dict["peak_memory"]

    def _measure_memory(self) -> None:
        if self.manifest["hardware"]["device"] == "cuda":
            peak = torch.cuda.max_memory_allocated()
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        self.peak_memory = max(self.peak_memory, peak)
