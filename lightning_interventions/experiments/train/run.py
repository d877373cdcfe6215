"""One training run, from its config to its record."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict

import torch
from pytorch_lightning import Callback, Trainer, seed_everything
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.utilities import rank_zero_only

from lightning_interventions.console import is_first_rank, logger
from lightning_interventions.data.datamodule import ImageDataModule
from lightning_interventions.errors import InterventionError
from lightning_interventions.execution.heap import keep_freed_memory
from lightning_interventions.execution.path import ExecutionPath
from lightning_interventions.experiments.common.output_folder import OutputFolder
from lightning_interventions.experiments.common.provenance import source_revision
from lightning_interventions.experiments.common.stored import Content
from lightning_interventions.experiments.common.trainer import build_trainer
from lightning_interventions.models.classifier import Classifier
from lightning_interventions.reproducibility.precision import strict_fp32
from lightning_interventions.reproducibility.settings import attribute_set
from lightning_interventions.rules.base import Rule
from lightning_interventions.strategy.devices.hardware import Hardware

from .builders import build_callbacks, build_classifier, build_loggers, build_rule
from .compile_and_capture import CompileAndCapture
from .config import TrainConfig
from .costs import CostTracker
from .diagnostics import RuleDiagnostics
from .divergence import Diverged, DivergenceGuard
from .formats import CHECKPOINT, MANIFEST, METRICS, OUTPUT, RECORD, TENSORBOARD, metrics_checksum, metrics_text
from .memory import require_run_fits
from .metrics_file import MetricsFile
from .record import make_manifest, make_record
from .rerun import RunCheckpointIO, earlier_run, require_no_stranded_run, resumed


def train(
    config: TrainConfig, observers: Sequence[Callback] = (), before_record: Callable[[], None] = lambda: None
) -> Content:
    """Start, resume or skip the run that `config` describes, and return its record.

    `observers` are extra callbacks that watch the run and must not change it. `before_record` is called when the
    training and the test have ended, just before the record is stored.
    """
    rule, callbacks, path = build_rule(config), build_callbacks(config), config.run_folder()
    # Under DDP the first process prepares the folder, and then starts the others with the same command.
    is_first = is_first_rank() or config.hardware.devices == 1
    require_no_stranded_run(config)
    has_ended = (path / RECORD.name).exists() and not config.fresh
    hardware = Hardware() if has_ended else config.hardware.claim()  # reading a record need not wait for a GPU
    if is_first and not has_ended:
        require_run_fits(config, rule, hardware)
    logger.info(f"Folder    {path}" if has_ended else f"Device    {hardware}\nFolder    {path}")
    datamodule = config.data.datamodule(config.batch_size, config.seed)
    data = datamodule.data
    logger.info(f"Data      {len(data.train):,} training and {len(data.test):,} test images. {data.split}")
    if data.overlap:
        logger.info(f"          Test images that are also training images: {len(data.overlap):,}.")

    with ExitStack() as held:
        held.enter_context(hardware.hide_gpus(own_process=True))
        folder = OutputFolder(path)
        if is_first:
            folder = held.enter_context(OUTPUT.open_folder(path, fresh=config.fresh))
            # Lightning takes its rank from variables such as SLURM_PROCID, and logs nothing unless that is 0.
            held.enter_context(attribute_set(rank_zero_only, "rank", 0))
            manifest = make_manifest(config, data, hardware, rule, source_revision([rule, *callbacks]))
            earlier = earlier_run(folder, config, manifest["data"], manifest["source"])
            if earlier and "status" in earlier:
                logger.info("This run has already ended; add fresh=true to repeat it.")
                return earlier
            if has_ended:
                raise InterventionError(f"The record in {path} was moved while this run started: run it again.")
            if earlier:
                logger.info(f"Resuming  {path / CHECKPOINT}")
            folder.require_free([RECORD.name])
            for name in (CHECKPOINT, METRICS, *([TENSORBOARD] if TENSORBOARD in (config.logger or {}) else [])):
                folder.reserve(name)
            folder.write_json(MANIFEST, resumed(earlier, manifest) if earlier else manifest)
        manifest = MANIFEST.read(path)
        with strict_fp32(manifest["threads"]):
            try:
                record = _run(config, manifest, folder, hardware, datamodule, rule, [*callbacks, *observers])
            except torch.OutOfMemoryError as error:
                raise InterventionError(f"{hardware} ran out of memory: lower batch_size or data.size.") from error
        before_record()
        if not is_first:
            return record
        return folder.write_json(RECORD, record | {"metrics_sha256": metrics_checksum(metrics_text(path))})


def _run(
    config: TrainConfig,
    manifest: Content,
    folder: OutputFolder,
    hardware: Hardware,
    datamodule: ImageDataModule,
    rule: Rule,
    callbacks: list[Callback],
) -> Content:
    def store_path(path: ExecutionPath) -> None:
        manifest["execution"] = asdict(path)
        if trainer.is_global_zero:
            manifest.update(folder.write_json(MANIFEST, manifest))

    seed_everything(config.seed, verbose=False)
    classifier = build_classifier(config, rule, datamodule)
    costs, diagnostics = CostTracker(classifier, datamodule), RuleDiagnostics(config.diagnostics, datamodule)
    classifier.use(ExecutionPath(**manifest["execution"]), config.batch_size // config.hardware.devices)
    if classifier.path.channels_last:  # the CPU's tuned path
        keep_freed_memory()
    logger.info(f"Path      {classifier.path}, {manifest['threads']} thread(s)")

    metrics = MetricsFile(folder.path / METRICS)
    trainer = build_trainer(
        classifier,
        hardware,
        epochs=config.epochs,
        callbacks=[
            *callbacks,
            costs,
            DivergenceGuard(),
            CompileAndCapture(datamodule, None if manifest["resumes"] else store_path),
            *([diagnostics] if config.diagnostics.enabled else []),
            metrics,
            LambdaCallback(on_save_checkpoint=lambda _, __, checkpoint: checkpoint.update(run=manifest)),
        ],
        checkpoints=(folder.path / CHECKPOINT).parent,
        reset=config.optimizer_reset,
        progress_bar=config.progress_bar,
        devices=config.hardware.devices,
        accumulate_grad_batches=config.accumulate,
        gradient_clip_val=config.clip_norm,
        logger=[metrics, *build_loggers(config)],
        default_root_dir=folder.path,
        use_distributed_sampler=False,
    )
    trainer.strategy.checkpoint_io = RunCheckpointIO()
    outcome = _fit_and_test(trainer, classifier, datamodule)
    return make_record(config, manifest, outcome, classifier.network, costs, diagnostics.found, trainer.strategy.resets)


def _fit_and_test(trainer: Trainer, classifier: Classifier, datamodule: ImageDataModule) -> Content:
    try:
        trainer.fit(classifier, datamodule=datamodule)
    except Diverged as divergence:
        return {"status": "diverged", "reason": str(divergence), "test_accuracy": None, "test_loss": None}
    (results,) = trainer.test(classifier, datamodule=datamodule, verbose=False)
    images = len(datamodule.data.test)
    accuracy = round(results["test/accuracy"] * images) / images  # Lightning averages in float32
    return {"status": "finished", "reason": None, "test_accuracy": accuracy, "test_loss": results["test/loss"]}
