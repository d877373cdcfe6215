"""Times whole epochs of several contenders, each in a process of its own.

They take turns, an epoch at a time, so that a machine whose speed drifts is fair to all of them.
"""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import hydra
import numpy as np
import torch
from omegaconf import OmegaConf
from PIL import Image
from plain_recipe import fit_plainly, step_biotorch
from pytorch_lightning import Callback
from timing import best_time

from lightning_interventions.execution.spinning import brief_spinning
from lightning_interventions.experiments.train.config import TrainConfig
from lightning_interventions.experiments.train.diagnostics import RuleDiagnostics
from lightning_interventions.experiments.train.run import train
from lightning_interventions.reproducibility.settings import variable_set
from lightning_interventions.rules import DynamicInnovation, rule_of

PEERS = ("plain", "pruned", "biotorch")


@dataclass(frozen=True)
class Course:
    images: Path
    count: int
    depth: int
    device: str

    def config(self, *overrides: str) -> TrainConfig:
        # The caller has claimed the device, and left it the only visible one.
        hardware = "cpu" if self.device == "cpu" else "any"
        keys = [
            "data=folder",
            "data.flip=true",
            f"data.train_size={self.count}",
            f"depth={self.depth}",
            f"hardware={hardware}",
        ]
        keys += ["progress_bar=false", *overrides]
        with hydra.initialize_config_module("lightning_interventions.conf", version_base="1.3"):
            config = OmegaConf.to_container(hydra.compose("train", keys), resolve=True)
        config["data"] |= {"root": str(self.images), "test_size": len(list(self.images.glob("test/[!.]*/")))}
        return TrainConfig.parse(config)


@dataclass
class Result:
    epochs: list[float] = field(default_factory=list)
    saves: list[float] = field(default_factory=list)
    peak_memory: int = 0

    @property
    def seconds(self) -> float:
        return statistics.median(self.epochs)

    def speed_over(self, other: "Result") -> float:
        """The median of the ratios between epochs of the same round."""
        return statistics.median(theirs / ours for ours, theirs in zip(self.epochs, other.epochs, strict=True))


def race(course: Course, names: Sequence[str], rounds: int) -> dict[str, Result]:
    """A name is a method with overrides, "plain" or "pruned" with its workers and any precision, or "biotorch"."""
    spawn, results = multiprocessing.get_context("spawn"), {name: Result() for name in names}
    with contextlib.ExitStack() as cleanup:
        scratch, pipes = Path(cleanup.enter_context(tempfile.TemporaryDirectory())), {}
        for index, name in enumerate(names):
            pipes[name], theirs = spawn.Pipe()
            process = spawn.Process(target=_contend, args=(name, course, scratch / str(index), theirs))
            with contextlib.ExitStack() as as_the_command_does:
                for variable in () if name.split()[0] in PEERS else brief_spinning().items():
                    as_the_command_does.enter_context(variable_set(*variable))
                process.start()
            theirs.close()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)  # a peer can take longer to exit than to race
            cleanup.callback(pipes[name].close)
        for pipe in pipes.values():
            _receive(pipe)
        for turn in range(rounds + 1):
            for name, pipe in pipes.items():
                pipe.send(None)
                seconds, save, results[name].peak_memory = _receive(pipe)
                if turn:  # the first epoch warms everything up
                    results[name].epochs.append(seconds)
                    results[name].saves.append(save)
    return results


def time_here(course: Course, name: str, rounds: int) -> Result:
    """One contender alone, in this process, whose output it silences. That spares each contender its imports."""
    messages: list[Any] = []

    def next_turn() -> None:
        if len(messages) == rounds + 2:
            raise EOFError

    with tempfile.TemporaryDirectory() as scratch:
        _contend(name, course, Path(scratch), SimpleNamespace(send=messages.append, recv=next_turn))
    if isinstance(messages[-1], str):
        raise RuntimeError(messages[-1])
    epochs, saves, peaks = map(list, zip(*messages[2:], strict=True))  # after the start and the first epoch
    return Result(epochs, saves, max(peaks))


def write_noise_images(folder: Path, count: int) -> Path:
    """Speed does not depend on what the images show."""
    pixels = np.random.default_rng(0).integers(256, size=(count + 10, 32, 32, 3), dtype=np.uint8)
    for index, image in enumerate(pixels):
        path = folder / ("train" if index < count else "test") / str(index % 10) / f"{index}.bmp"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return folder


def _receive(pipe: Any) -> Any:
    if isinstance(message := pipe.recv(), str):
        raise SystemExit(message)
    return message


class _Turns(Callback):
    """Reports the last epoch's time, and waits for the next turn."""

    def __init__(self, pipe: Any, device: str) -> None:
        self.pipe, self.device = pipe, device
        self.started = self.epoch_ended = time.perf_counter()
        self.diagnostic_seconds = 0.0

    def wait(self) -> None:
        peak = 0
        if self.device == "cuda":
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_reserved()
        now = time.perf_counter()
        self.pipe.send((now - self.started + self.diagnostic_seconds, now - self.epoch_ended, peak))
        self.pipe.recv()
        self.started = time.perf_counter()

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        (diagnostics,) = (callback for callback in trainer.callbacks if isinstance(callback, RuleDiagnostics))
        if trainer.current_epoch == 0:
            self.diagnostics = diagnostics.config
            diagnostics.config = self.diagnostics.replace(audit_every=10**9, alignment_every=10**9)
        self.wait()
        if trainer.current_epoch == 1:
            self.diagnostic_seconds = trainer.num_training_batches * self._seconds_a_step(diagnostics, pl_module)
            self.started = time.perf_counter()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self.epoch_ended = time.perf_counter()

    def _seconds_a_step(self, diagnostics: RuleDiagnostics, pl_module: Any) -> float:
        """Alignment and audits come too seldom to fall in every epoch, so each epoch bears their mean cost instead."""
        seconds = best_time(lambda: diagnostics.measure_alignment(pl_module), 1)[0] / self.diagnostics.alignment_every
        if isinstance(rule_of(pl_module.network), DynamicInnovation):
            data = diagnostics.datamodule
            batch = next(iter(data.probe_batches(data.batch_size, pl_module.device)))
            # The heap grows in a run's first two audits, which makes those unlike the hundreds that follow.
            audit = best_time(lambda: diagnostics.audit(pl_module, batch), 3)[0]
            seconds += audit / self.diagnostics.audit_every
        return seconds


def _contend(name: str, course: Course, folder: Path, pipe: Any) -> None:
    silence = os.open(os.devnull, os.O_WRONLY)
    os.dup2(silence, 1)
    os.dup2(silence, 2)
    turns, (kind, *options) = _Turns(pipe, course.device), name.split()
    try:
        if kind in PEERS:
            data = course.config().data.load()
            if kind == "plain":
                fit_plainly(data, course.depth, course.device, int(options[0]), turns.wait, *options[1:])
            elif kind == "pruned":
                fit_plainly(data, course.depth, course.device, int(options[0]), turns.wait, sparsity=0.9)
            else:
                step_biotorch(data, course.depth, course.device, turns.wait)
        else:
            record = train(course.config(f"method={kind}", *options).replace(out=str(folder)), [turns])
            pipe.send(f"{name} ended early: {record['reason']}")
    except EOFError:
        pass  # the race is over
    except Exception:
        pipe.send(f"{name} failed:\n{traceback.format_exc()}")
