import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
from callback_support import (
    QUIET,
    Manual,
    Resumable,
    Steps,
    Task,
    adam,
    assert_equal,
    assert_same_model,
    assert_zero_outside_masks,
    fit,
    inactive,
    loader,
    mlp,
    steps,
    watch,
)
from pytorch_lightning.callbacks import ModelCheckpoint

from lightning_interventions import masks, modulations, restore
from lightning_interventions.callbacks import KeepMasks, Modulation, NoiseSchedule, Pruning, Regrowth
from lightning_interventions.errors import InterventionError

RECIPES = {
    "one-shot": lambda: [Pruning(0.5, at=2), Pruning(fraction=0.3, at=4), Regrowth(0.5, at=7, window=4)],
    "gradual": lambda: [Pruning(0.9, at=1, until="75%", every=2, allocation="erk")],
    "lottery": lambda: [Pruning(fraction=0.3, at=3, every=3, rewind=1, score="random")],
    "rigl": lambda: [
        Pruning(0.8, score="snip"),
        Regrowth.rigl(every=3),
        Regrowth.set(every="0.5ep", std=0.1),
    ],
    "sites": lambda: [NoiseSchedule(0.5, 0.1, at=2, interval="step"), Modulation(0.7, "tanh", at=3, until=8)],
}


def saving_every_batch(folder):
    def save(trainer, model):
        trainer.save_checkpoint(folder / f"{trainer.fit_loop.total_batch_idx + 1}.ckpt")

    return watch(on_train_batch_end=save)


def rewinding_loader(data):
    return watch(on_train_epoch_start=lambda trainer, model: setattr(data, "position", 0))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_resume_from_any_step_equals_the_uninterrupted_run(recipe, tmp_path):
    def run(callbacks, *others, seed=0, **options):
        model, data = Task(mlp(seed), adam), Resumable()
        fit(model, [*callbacks, *others, rewinding_loader(data)], data, **options)
        return model, [getattr(callback, "history", None) for callback in callbacks]

    at_epoch_end = ModelCheckpoint(tmp_path, "end{epoch}", save_top_k=-1)
    whole, history = run(RECIPES[recipe](), saving_every_batch(tmp_path), at_epoch_end, enable_checkpointing=True)
    # Plain Lightning cannot resume exactly from an epoch's last batch, so its end stands in for batch 6.
    for name in [1, 2, 3, 4, 5, "endepoch=0", 7, 8, 9, 10, 11]:
        resumed, again = run(RECIPES[recipe](), seed=9, ckpt_path=tmp_path / f"{name}.ckpt")
        assert_same_model(resumed, whole)
        assert again == history


def test_a_resume_inside_a_manual_accumulation_window_scores_the_whole_window(tmp_path):
    class KeepsGradients(Manual):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["gradients"] = [parameter.grad for parameter in self.parameters()]

        def on_load_checkpoint(self, checkpoint):
            self.saved = checkpoint["gradients"]

        def on_train_start(self):
            for parameter, gradient in zip(self.parameters(), getattr(self, "saved", []), strict=False):
                parameter.grad = gradient

    def run(*others, **options):
        model, data = KeepsGradients(window=2), Resumable()
        fit(
            model,
            [Pruning(0.8), Regrowth.rigl(every=2, until=6), *others, rewinding_loader(data)],
            data,
            **options,
        )
        return model

    whole = run(saving_every_batch(tmp_path))
    assert_same_model(run(ckpt_path=tmp_path / "3.ckpt"), whole)


def test_a_lightning_pytorch_trainer_gives_the_same_results_and_resumes(tmp_path):
    class Unified(Steps, lightning.pytorch.LightningModule):
        pass

    def run(kind, namespace, *others, **options):
        model, data = kind(), Resumable()
        callbacks = [*RECIPES["rigl"](), *RECIPES["sites"](), *others, rewinding_loader(data)]
        fit(model, callbacks, data, namespace=namespace, **options)
        return model

    reference = run(Task, pl)
    assert_same_model(run(Unified, lightning.pytorch, saving_every_batch(tmp_path)), reference)
    assert_same_model(run(Unified, lightning.pytorch, ckpt_path=tmp_path / "4.ckpt"), reference)


@pytest.fixture
def trained(tmp_path):
    model = Task()
    trainer = fit(model, [Pruning(0.75), Modulation(0.5, "tanh")])
    trainer.save_checkpoint(tmp_path / "full.ckpt")
    trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    return model


@pytest.mark.parametrize("name", ["full.ckpt", "weights.ckpt"])
def test_restore_needs_no_trainer(trained, tmp_path, name):
    model, inputs = restore(Task(mlp(5)), tmp_path / name), torch.randn(4, 8)
    assert_same_model(model, trained)
    assert_equal(model(inputs), trained(inputs))


@pytest.mark.parametrize("name", ["full.ckpt", "weights.ckpt"])
def test_an_evaluation_from_a_checkpoint_gets_its_masks_and_modulation(trained, tmp_path, name):
    model = Task(mlp(5))
    outputs = pl.Trainer(callbacks=[KeepMasks()], **QUIET).predict(model, loader(1), ckpt_path=tmp_path / name)
    assert_equal(outputs, [trained(batch[0]) for batch in loader(1)])
    assert_equal(masks(model), masks(trained))


def test_restoring_a_plain_checkpoint_takes_masks_and_modulation_off(trained):
    plain = Task(mlp(5))
    assert_same_model(restore(trained, plain.state_dict()), plain)
    assert not modulations(trained)


def test_masks_take_a_byte_in_memory_and_a_bit_on_disk(trained, tmp_path):
    stored = torch.load(tmp_path / "full.ckpt", weights_only=True)["interventions"]["masks"]
    assert sum(mask["bits"].untyped_storage().nbytes() for mask in stored.values()) == 368 // 8
    assert sum(layer._weight_masks["weight"].untyped_storage().nbytes() for layer in trained.net[::2]) == 368


def test_a_newer_format_is_refused(trained, tmp_path):
    checkpoint = torch.load(tmp_path / "full.ckpt", weights_only=True)
    checkpoint["interventions"]["format_version"] += 1
    with pytest.raises(InterventionError, match="has format 3"):
        restore(Task(), checkpoint)


def test_resuming_without_the_callbacks_is_not_silent(tmp_path):
    fit(Task(), [Pruning(0.75)]).save_checkpoint(tmp_path / "last.ckpt")
    with pytest.warns(UserWarning, match=r"add the following callbacks.*Pruning\(sparsity=0.75"):
        fit(Task(), [], ckpt_path=tmp_path / "last.ckpt")


def test_a_branch_with_other_callbacks_keeps_the_masks(trained, tmp_path):
    model, noise, sigmas = Task(), NoiseSchedule(0.4, 0.0), []
    record = watch(on_train_epoch_end=lambda trainer, model: sigmas.append(noise.sigma))
    with pytest.warns(UserWarning, match="add the following callbacks"):
        fit(model, [noise, record], ckpt_path=tmp_path / "full.ckpt", max_epochs=5)
    assert_equal(masks(model), masks(trained))
    assert_zero_outside_masks(model)
    assert sigmas == [0.4, 0.2, 0.0]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_used_callback_treats_a_new_model_as_a_fresh_one_does(recipe):
    used = RECIPES[recipe]()
    first = Task()
    fit(first, used)
    kept, models = masks(first), []
    for callbacks in (used, RECIPES[recipe]()):
        models.append(Task(mlp(3)))
        fit(models[-1], callbacks)
    assert_same_model(*models)
    assert_equal(masks(first), kept)


def test_the_same_trainer_carries_on_with_its_model_and_starts_afresh_with_another():
    model, pruning = Task(), Pruning(fraction=0.5, at=2)
    trainer = fit(model, [pruning])
    pl.Trainer(callbacks=[pruning], **QUIET).predict(model, loader())
    trainer.predict(Task(), loader())
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, loader())
    assert (steps(pruning), inactive(model)["net.0.weight"]) == ([2], 64)
    other = Task()
    trainer.fit_loop.max_epochs = 4
    trainer.fit(other, loader())
    assert (steps(pruning), inactive(other)["net.0.weight"]) == ([18], 64)


def test_a_second_fit_does_not_damp_twice():
    model, modulation = Task(), Modulation(0.5)
    for _ in range(2):
        fit(model, [modulation])
    assert modulations(model) == {"net.1": (0.5, None), "net.3": (0.5, None)}


def test_old_masks_stay_out_of_a_checkpoint_of_new_dense_weights(tmp_path):
    model, dense = Task(), Task(mlp(4))
    trainer = fit(model, [Pruning(0.75)])
    model.load_state_dict(dense.state_dict())
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert_same_model(restore(Task(), tmp_path / "last.ckpt"), dense)


def test_old_masks_do_not_zero_weights_that_were_trained_densely_since():
    model = Task()
    fit(model, [Pruning(0.75)])
    fit(model, [])
    with pytest.warns(UserWarning, match="no longer zero outside its mask"):
        fit(model, [NoiseSchedule(0.1)])
    assert not masks(model)
    assert model.net[0].weight.all()
