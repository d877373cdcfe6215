"""One training run, from its config to its record."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, replace

import torch
from pytorch_lightning import Callback, seed_everything
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.loggers import Logger
from pytorch_lightning.utilities import rank_zero_only
from torch import nn

from lightning_interventions.console import is_first_rank, logger
from lightning_interventions.data.base import TrainingData
from lightning_interventions.errors import InterventionError
from lightning_interventions.execution.heap import keep_freed_memory
from lightning_interventions.execution.path import ExecutionPath
from lightning_interventions.experiments.common.output_folder import OutputFolder
from lightning_interventions.experiments.common.provenance import source_revision
from lightning_interventions.experiments.common.stored import Content
from lightning_interventions.experiments.common.trainer import build_trainer
from lightning_interventions.kernels.interface import CompilationError
from lightning_interventions.models.survey import require_trains_on_one, survey
from lightning_interventions.reproducibility.precision import strict_fp32, tensor_float_32
from lightning_interventions.reproducibility.settings import attribute_set
from lightning_interventions.rules.base import Rule
from lightning_interventions.rules.parts import find_parts
from lightning_interventions.rules.saved_state import is_built_in
from lightning_interventions.sparsity.flops import count_flops
from lightning_interventions.strategy.devices.hardware import Hardware

from .builders import build_callbacks, build_classifier, build_data, build_rule, precision_plugins
from .compile_and_capture import CompileAndCapture
from .config import TrainConfig
from .costs import CostTracker
from .diagnostics import RuleDiagnostics
from .divergence import DivergenceGuard
from .evaluation import fit_and_evaluate
from .first_mask import with_its_first_mask
from .formats import (
    BEST,
    CHECKPOINT,
    MANIFEST,
    METRICS,
    OUTPUT,
    RECORD,
    TENSORBOARD,
    examples_noun,
    metrics_checksum,
    metrics_text,
)
from .loggers import open_loggers
from .memory import require_network_fits, require_run_fits
from .metrics_file import MetricsFile
from .networks import build_network, users_code
from .path import path_for
from .pruning import flop_counters, pruning_record
from .record import make_manifest, make_record
from .rerun import RunCheckpointIO, earlier_run, require_no_stranded_run, resumed
from .selection import selection_callbacks

# A checkpoint can take as long as a small data set's epoch, and a GPU stands still meanwhile.
MIN_SECONDS_BETWEEN_SAVES = 2.0
MIN_SECONDS_BETWEEN_SAVES_ON_A_GPU = 10.0


def train(
    config: TrainConfig, observers: Sequence[Callback] = (), before_record: Callable[[], None] = lambda: None
) -> Content:
    """Start, resume or skip the run that `config` describes, and return its record.

    `observers` are extra callbacks that watch the run and must not change it. `before_record` is called when the
    training and the test have ended, just before the record is stored.
    """
    config = with_its_first_mask(config)
    rule, callbacks, path = build_rule(config), build_callbacks(config), config.run_folder()
    # Under DDP the first process prepares the folder, and then starts the others with the same command.
    is_first = is_first_rank() or config.hardware.devices == 1
    require_no_stranded_run(config)
    has_ended = (path / RECORD.name).exists() and not config.fresh
    hardware = Hardware() if has_ended else config.hardware.claim()  # reading a record need not wait for a GPU
    if is_first and not has_ended:
        require_run_fits(config, rule, hardware)
    logger.info(f"Folder    {path}" if has_ended else f"Device    {hardware}\nFolder    {path}")

    with ExitStack() as held:
        held.enter_context(hardware.hide_gpus(own_process=True))
        datamodule = build_data(config, rule)
        _announce(config, data := datamodule.record())
        if not has_ended:
            network, execution = prepare_network(config, datamodule, rule, hardware, callbacks)
        folder = OutputFolder(path)
        if is_first:
            folder = held.enter_context(OUTPUT.open_folder(path, fresh=config.fresh))
            # Lightning takes its rank from variables such as SLURM_PROCID, and logs nothing unless that is 0.
            held.enter_context(attribute_set(rank_zero_only, "rank", 0))
            source = source_revision([rule, *callbacks, *users_code(config)])
            earlier = earlier_run(folder, config, data, source)
            if earlier and "status" in earlier:
                logger.info("This run has already ended; add fresh=true to repeat it.")
                return earlier
            if has_ended:
                raise InterventionError(f"The record in {path} was moved while this run started: run it again.")
            if earlier:
                logger.info(f"Resuming  {path / CHECKPOINT}")
            folder.require_free([RECORD.name])
            optional = {BEST: config.keep == "best", TENSORBOARD: TENSORBOARD in (config.logger or {})}
            for name in (CHECKPOINT, METRICS, *(name for name, is_used in optional.items() if is_used)):
                folder.reserve(name)
            manifest = make_manifest(config, data, hardware, execution, source)
            folder.write_json(MANIFEST, resumed(earlier, manifest) if earlier else manifest)
        manifest = MANIFEST.read(path)
        loggers = held.enter_context(open_loggers(config, folder, is_first))
        with strict_fp32(manifest["threads"]), tensor_float_32() if config.precision == "tf32" else nullcontext():
            try:
                watching = [*callbacks, *observers]
                record = _run(config, manifest, folder, hardware, datamodule, network, rule, watching, loggers)
            except torch.OutOfMemoryError as error:
                raise InterventionError(f"{hardware} ran out of memory: lower batch_size or data.size.") from error
            except CompilationError as error:  # an audit or a new shape can need a kernel that the start did not try
                advice = "the run must go on as it began: fix that, or add fresh=true execution=eager"
                raise InterventionError(f"Compilation failed ({error}), and {advice}.") from error
        before_record()
        if not is_first:
            return record
        return folder.write_json(RECORD, record | {"metrics_sha256": metrics_checksum(metrics_text(path))})


def prepare_network(
    config: TrainConfig, data: TrainingData, rule: Rule, hardware: Hardware, callbacks: Sequence[Callback] = ()
) -> tuple[nn.Module, ExecutionPath]:
    """The network, tried on the data and still without its rule, and the path on which a new run would execute it."""
    require_network_fits(config, data)
    seed_everything(config.seed, verbose=False)
    network = build_network(config.model, config.depth, data.shape, len(data.classes), config.seed)
    inputs, _ = next(iter(data.probe_batches(2, torch.device("cpu"), 2)))
    found = survey(network, inputs, len(data.classes))
    rule.check(network, find_parts(network))
    if not hardware.gpus:
        require_network_fits(config, data, found.activations)
    if data.train_count % data.batch_size == 1 or data.batch_size == 1:
        require_trains_on_one(network, inputs)
    return network, path_for(config, hardware.device, network, found, data, rule, callbacks)


def _announce(config: TrainConfig, data: Content) -> None:
    noun = examples_noun(data)
    logger.info(f"Data      {data['train_images']:,} training and {data['test_images']:,} test {noun}. {data['split']}")
    if data["overlap"]:
        logger.info(f"          Test {noun} that are also training {noun}: {data['overlap']:,}.")
    if not data["val_images"] and (config.keep == "best" or config.patience):
        raise InterventionError("keep=best and patience go by the validation accuracy: add data.val_size=0.1.")
    if not data["val_images"] and not config.test:
        logger.info("With test=false and no validation set, this run gives no accuracy: add data.val_size=0.1 for one.")
    if config.model.kind != "resnet" and config.depth != config.DEFAULT_DEPTH:
        logger.info("depth is a ResNet's, and does not change this model: add --help to see its own keys.")


def _run(
    config: TrainConfig,
    manifest: Content,
    folder: OutputFolder,
    hardware: Hardware,
    datamodule: TrainingData,
    network: nn.Module,
    rule: Rule,
    callbacks: list[Callback],
    loggers: list[Logger],
) -> Content:
    def store_path(path: ExecutionPath) -> None:
        manifest["execution"] = asdict(path)
        if trainer.is_global_zero:
            manifest.update(folder.write_json(MANIFEST, manifest))

    plain = {"tensors": len(network.state_dict()), "rule_predicts": rule.defines_prediction}
    classifier = build_classifier(config, network, rule, datamodule)
    costs, diagnostics = CostTracker(classifier, datamodule), RuleDiagnostics(config.diagnostics, datamodule)
    classifier.use(ExecutionPath(**manifest["execution"]), datamodule.batch_size // config.hardware.devices)
    is_alone = config.hardware.devices == config.accumulate == 1
    classifier.has_plain_steps = is_alone and not (config.callbacks or config.clip_norm) and is_built_in(type(rule))
    if config.execution != "eager" and not hardware.gpus:
        keep_freed_memory()
    logger.info(f"Path      {classifier.path}, {manifest['threads']} thread(s)")

    metrics, counters = MetricsFile(folder.path / METRICS), flop_counters(callbacks, classifier, datamodule)
    trainer = build_trainer(
        classifier,
        hardware,
        epochs=config.epochs,
        callbacks=[
            *callbacks,
            *counters,
            costs,
            DivergenceGuard(),
            CompileAndCapture(datamodule, config.precision == "32", None if manifest["resumes"] else store_path),
            *([diagnostics] if config.diagnostics.enabled else []),
            metrics,
            LambdaCallback(on_save_checkpoint=lambda _, __, checkpoint: checkpoint.update(run=manifest)),
            *selection_callbacks(config, folder.path),
        ],
        checkpoints=(folder.path / CHECKPOINT).parent,
        reset=config.optimizer_reset,
        progress_bar=config.progress_bar,
        plugins=precision_plugins(config, hardware.device),
        devices=config.hardware.devices,
        accumulate_grad_batches=config.accumulate,
        gradient_clip_val=config.clip_norm,
        logger=[metrics, *loggers],
        default_root_dir=folder.path,
        use_distributed_sampler=False,
        num_sanity_val_steps=0,
    )
    trainer.strategy.checkpoint_io = RunCheckpointIO()
    gap = MIN_SECONDS_BETWEEN_SAVES_ON_A_GPU if hardware.gpus else MIN_SECONDS_BETWEEN_SAVES
    trainer.strategy.options = replace(trainer.strategy.options, epoch_gap=gap)
    outcome = fit_and_evaluate(trainer, classifier, datamodule, config.test, folder)
    outcome["val_history"] = [row["val/accuracy"] for row in metrics.rows if "val/accuracy" in row]
    inputs, _ = classifier.to_memory_format(next(iter(datamodule.probe_batches(1, classifier.device))))
    flops = count_flops(classifier.network, inputs)
    outcome |= {"network": plain, "flops": {"dense": flops.dense, "sparse": flops.sparse}}
    outcome["pruning"] = pruning_record(callbacks, counters)
    return make_record(config, manifest, outcome, classifier.network, costs, diagnostics.found, trainer.strategy.resets)
