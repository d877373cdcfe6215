"""A foreign project, stopped and resumed, against the same project run whole under Lightning's own strategy."""

import warnings
from importlib import import_module

import pytest
import torch
from foreign_project import QUIET, loader, module, small_module

from lightning_interventions import InterventionStrategy
from lightning_interventions.strategy import InexactResumeWarning

MUST_BE_EXACT = pytest.mark.filterwarnings("error::lightning_interventions.strategy.InexactResumeWarning")


class Crash(Exception):
    pass


class Project:
    """3 epochs of 5 batches, with validation. `log` gathers every logged row and the late callback's calls."""

    def __init__(self, folder, namespace="pytorch_lightning", data=loader, manual=False, small=False, **trainer):
        self.small = small
        self.folder, self.lightning, self.namespace = folder, import_module(namespace), namespace
        self.data, self.manual, self.options = data, manual, {"max_epochs": 3, "log_every_n_steps": 1} | trainer
        self.log, self.callbacks = [], list

    def fit(self, *callbacks, seed=0, ours=True, ckpt_path=None, **trainer):
        log, lightning = self.log, self.lightning

        class Rows(lightning.loggers.Logger):
            name = version = ""

            def log_hyperparams(self, *args):
                pass

            def log_metrics(self, metrics, step):
                log.append((step, dict(metrics)))

        late = lightning.callbacks.LambdaCallback(
            **{
                hook: lambda trainer, *_, hook=hook: log.append((hook, trainer.current_epoch, trainer.global_step))
                for hook in ("on_train_batch_end", "on_train_epoch_end")
            }
        )
        lightning.seed_everything(seed, verbose=False)
        model = small_module(self.namespace) if self.small else module(self.namespace, self.manual)
        options = QUIET | {"logger": Rows(), "enable_checkpointing": False} | self.options | trainer
        self.trainer = lightning.Trainer(
            strategy=InterventionStrategy() if ours else "auto",
            callbacks=[*self.callbacks(), *callbacks, late],
            default_root_dir=self.folder,
            **options,
        )
        self.trainer.fit(model, **self.loaders(), ckpt_path=ckpt_path)
        return model.state_dict()

    def loaders(self):
        return {"train_dataloaders": self.data(), "val_dataloaders": loader(16, shuffle=False)}

    def at(self, hook, count, action):
        calls = []

        def act(trainer, *args, **kwargs):
            if not trainer.sanity_checking:
                calls.append(1)
                if len(calls) == count:
                    action(trainer)

        return self.lightning.callbacks.LambdaCallback(**{hook: act})

    def save_and_crash(self, trainer):
        trainer.save_checkpoint(self.folder / "stop.ckpt")
        raise Crash

    def reference(self):
        weights, log = self.fit(ours=False), self.log
        self.log = []
        return weights, log

    def check_crash_at(self, hook, count):
        weights, log = self.reference()
        with pytest.raises(Crash):
            self.fit(self.at(hook, count, self.save_and_crash))
        torch.load(self.folder / "stop.ckpt", weights_only=True)
        # The saver is here again, as in a script that is run again. Another seed shows that the state is restored.
        assert_same(self.fit(self.at(hook, 0, None), seed=1, ckpt_path=self.folder / "stop.ckpt"), weights)
        return log

    def resumes_from(self, *stops):
        """Saves at each (hook, count) of one fit. Returns, for each, whether its resume is exact, and its warnings."""
        weights, _ = self.reference()
        paths = [self.folder / f"{index}.ckpt" for index in range(len(stops))]

        def savers(is_active):
            actions = [lambda trainer, path=path: trainer.save_checkpoint(path) for path in paths]
            return [self.at(hook, count * is_active, act) for (hook, count), act in zip(stops, actions, strict=True)]

        assert_same(self.fit(*savers(True)), weights)
        outcomes = {}
        for stop, path in zip(stops, paths, strict=True):
            with warnings.catch_warnings(record=True, action="always") as caught:
                resumed = self.fit(*savers(False), seed=1, ckpt_path=path)
            said = [str(warning.message) for warning in caught if warning.category is InexactResumeWarning]
            outcomes[stop] = all(map(torch.equal, resumed.values(), weights.values())), said
        return outcomes

    def check_resumes_from(self, *stops):
        faults = {stop: outcome for stop, outcome in self.resumes_from(*stops).items() if outcome != (True, [])}
        assert not faults, faults


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
