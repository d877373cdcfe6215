"""Run as a script: fits the foreign project on two CPU processes, whole and resumed from each checkpoint."""

import os
import signal
import sys
from importlib import import_module
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parent.parent))
from foreign_project import QUIET, loader, module

from lightning_interventions import InterventionStrategy

namespace, folder = sys.argv[1], Path(sys.argv[2])
lightning = import_module(namespace)


def fit(name, *callbacks, ckpt_path=None, ours=True, **strategy):
    lightning.seed_everything(1 if ckpt_path else 0, verbose=False)
    model = module(namespace)
    own_seed = lightning.callbacks.LambdaCallback(
        on_fit_start=lambda trainer, _: torch.manual_seed(torch.initial_seed() + trainer.global_rank)
    )
    trainer = lightning.Trainer(
        strategy=InterventionStrategy(**strategy) if ours else "ddp",
        devices=2,
        max_epochs=3,
        accumulate_grad_batches=2,
        enable_checkpointing=False,
        default_root_dir=folder,
        callbacks=[own_seed, *callbacks],
        **QUIET,
    )
    try:
        trainer.fit(model, loader(80), loader(32, shuffle=False), ckpt_path=ckpt_path)
    except SystemExit as stop:
        (folder / f"exit-{trainer.global_rank}").write_text(str(stop.code))
        return
    result = {"weights": dict(model.named_parameters()), "metrics": dict(trainer.callback_metrics)}
    torch.save(result, folder / f"{name}-rank{trainer.global_rank}.pt")


def save(trainer, *_):
    trainer.save_checkpoint(folder / f"{len(saved)}.ckpt")
    saved.append(folder / f"{len(saved)}.ckpt")


def signal_one_rank(trainer, *_):
    if trainer.global_rank == 1 and trainer.fit_loop.total_batch_idx == 7:
        os.kill(os.getpid(), signal.SIGTERM)


def note_last_checkpoint(trainer, *_):
    if trainer.is_global_zero and trainer.fit_loop.total_batch_idx == 2:
        (folder / "timed" / "last.ckpt").rename(folder / "timed.ckpt")


saved = []
fit("plain", ours=False)
fit("whole", lightning.callbacks.LambdaCallback(on_train_batch_end=save, on_train_epoch_end=save))
fit("signalled", lightning.callbacks.LambdaCallback(on_train_batch_start=signal_one_rank))
# Only the second rank's clock says that a checkpoint is due, and it must not save alone.
timed = lightning.callbacks.LambdaCallback(on_train_batch_start=note_last_checkpoint)
fit("timed", timed, folder=folder / "timed", checkpoint_interval=0 if os.environ["LOCAL_RANK"] == "1" else None)
for index, path in enumerate([*saved[:12], folder / "checkpoints" / "last.ckpt"]):
    fit(f"resumed{index}", ckpt_path=path)
