"""One training run, from its config to its record."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer, seed_everything
from pytorch_lightning.callbacks import Checkpoint, EarlyStopping, Timer, TQDMProgressBar
from pytorch_lightning.plugins.environments import LightningEnvironment

from lightning_interventions.console import is_first_rank, logger
from lightning_interventions.data.datamodule import ImageDataModule
from lightning_interventions.errors import InterventionError
from lightning_interventions.execution.path import ExecutionPath
from lightning_interventions.experiments.common.checks import Config
from lightning_interventions.files import lock_folder, read_json, write_json
from lightning_interventions.models.classifier import Classifier
from lightning_interventions.reproducibility.precision import strict_fp32
from lightning_interventions.rules.base import Rule
from lightning_interventions.rules.macs import count_macs
from lightning_interventions.strategy.devices.hardware import Hardware
from lightning_interventions.strategy.strategies import InterventionStrategy

from .assembly import build, build_classifier, build_data, build_group, build_hardware
from .compile_and_capture import CompileAndCapture
from .config import check_settings, run_folder
from .costs import Ledger
from .diagnostics import Diagnosis
from .divergence import Diverged, DivergenceGuard
from .manifest import new_manifest, resumed_manifest
from .metrics_file import MetricsFile
from .record import make_record
from .run_files import FORMAT_VERSION
from .run_folder import RunFolder


def train(
    config: Config, observers: Sequence[Callback] = (), images_key: str | None = None
) -> tuple[dict[str, Any], Path]:
    """Start, resume or skip the run that `config` describes, and return its record and folder.

    `observers` are extra callbacks that watch the run and must not change it. Successive runs with the same
    `images_key` and data decode their images once.
    """
    check_settings(config)
    rule = build("method.rule", config["method"]["rule"])
    if not isinstance(rule, Rule):
        raise InterventionError(f"method.rule must be a subclass of Rule, and {type(rule).__name__} is not.")
    interventions = build_group(config, "callbacks")
    for callback in interventions:
        if isinstance(callback, EarlyStopping | Timer):
            raise InterventionError(f"A run trains for all its epochs, so it takes no {type(callback).__name__}.")
    folder = RunFolder(run_folder(config))
    has_ended = folder.record.exists() and not config["fresh"]
    hardware = Hardware() if has_ended else build_hardware(config)  # reading a record need not wait for a card
    logger.info(f"Folder    {folder.path}" if has_ended else f"Device    {hardware}\nFolder    {folder.path}")
    datamodule = build_data(config, images_key)

    with ExitStack() as held:
        if is_first_rank():
            held.callback(lock_folder(folder.path).release)
            manifest = new_manifest(config, datamodule.data, hardware, rule, interventions)
            earlier = folder.earlier_manifest(manifest)
            if earlier and folder.record.exists():
                logger.info("This run has already ended; add fresh=true to repeat it.")
                return read_json(folder.record, FORMAT_VERSION), folder.path
            if has_ended:
                raise InterventionError(f"{folder.record} was moved while this run started: run the command again.")
            if earlier:
                logger.info(f"Resuming  {folder.checkpoint}")
            folder.write_manifest(resumed_manifest(earlier, manifest) if earlier else manifest)
        manifest = folder.read_manifest()
        held.enter_context(strict_fp32(manifest["threads"]))
        try:
            record = _run(config, manifest, folder, hardware, datamodule, rule, [*interventions, *observers])
        except torch.OutOfMemoryError as error:
            raise InterventionError(f"{hardware} ran out of memory: lower batch_size or data.size.") from error
        if is_first_rank():
            write_json(folder.record, record)
    return record, folder.path


def _run(
    config: Config,
    manifest: dict[str, Any],
    folder: RunFolder,
    hardware: Hardware,
    datamodule: ImageDataModule,
    rule: Rule,
    callbacks: list[Callback],
) -> dict[str, Any]:
    def store_path(path: ExecutionPath) -> None:
        manifest["execution"] = asdict(path)
        if is_first_rank():
            folder.write_manifest(manifest)

    seed_everything(config["seed"], verbose=False)
    classifier = build_classifier(config, rule, datamodule)
    images, _ = next(iter(datamodule.probe_batches(2, torch.device("cpu"))))
    ledger = Ledger(count_macs(classifier.network, images), manifest)
    classifier.use(ExecutionPath(**manifest["execution"]), config["batch_size"] // config["hardware"]["devices"])
    logger.info(f"Path      {classifier.path}, {manifest['threads']} thread(s)")

    timing = {key: value for key, value in config["diagnostics"].items() if key != "enabled"}
    diagnosis = Diagnosis(datamodule, **timing)
    callbacks = [
        *callbacks,
        ledger,
        DivergenceGuard(),
        CompileAndCapture(datamodule, None if manifest["resumes"] else store_path),
    ]
    trainer = _trainer(config, folder, hardware, callbacks + [diagnosis] * config["diagnostics"]["enabled"])
    outcome = _fit_and_test(trainer, classifier, datamodule)
    strategy: Any = trainer.strategy
    return make_record(manifest, outcome, classifier, ledger, diagnosis.found, strategy.resets)


def _trainer(config: Config, folder: RunFolder, hardware: Hardware, callbacks: list[Callback]) -> Trainer:
    metrics = MetricsFile(folder.metrics)
    if config["progress_bar"]:
        callbacks = [*callbacks, TQDMProgressBar(refresh_rate=1 if sys.stdout.isatty() else 200)]
    return Trainer(
        strategy=InterventionStrategy(hardware, reset=config["optimizer_reset"], folder=folder.checkpoint.parent),
        accelerator=hardware.device.type,
        devices=config["hardware"]["devices"],
        # A run is one job on one host. Under Slurm, Lightning would otherwise take ranks and signals from it.
        plugins=[LightningEnvironment()],
        max_epochs=config["epochs"],
        accumulate_grad_batches=config["accumulate"],
        gradient_clip_val=config["clip_norm"],
        callbacks=[*callbacks, metrics],
        logger=[metrics, *build_group(config, "logger", save_dir=str(folder.path))],
        default_root_dir=folder.path,
        # The strategy writes last.ckpt, so Lightning adds no callback of its own for that.
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
        enable_progress_bar=config["progress_bar"],
        enable_model_summary=False,
        use_distributed_sampler=False,
    )


def _fit_and_test(trainer: Trainer, classifier: Classifier, datamodule: ImageDataModule) -> dict[str, Any]:
    try:
        trainer.fit(classifier, datamodule=datamodule)
    except Diverged as divergence:
        return {"status": "diverged", "reason": str(divergence), "test_accuracy": None, "test_loss": None}
    (results,) = trainer.test(classifier, datamodule=datamodule, verbose=False)
    images = len(datamodule.data.test)
    accuracy = round(results["test/accuracy"] * images) / images  # Lightning averages in float32
    return {"status": "finished", "reason": None, "test_accuracy": accuracy, "test_loss": results["test/loss"]}
