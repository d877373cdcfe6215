"""A checkpoint from any stage of Lightning's loops resumes exactly."""

import copy

import pytest
from foreign_project import NAMESPACES, loader
from resume_support import MUST_BE_EXACT, Crash, Project, assert_same

from lightning_interventions import InterventionStrategy
from lightning_interventions.strategy import InexactResumeWarning

pytestmark = MUST_BE_EXACT


@pytest.mark.parametrize("namespace", NAMESPACES)
def test_an_uninterrupted_fit_is_lightnings_own(tmp_path, namespace):
    project = Project(tmp_path, namespace)
    weights, log = project.reference()
    assert_same(project.fit(), weights)
    assert project.log == log
    assert isinstance(project.trainer.strategy, InterventionStrategy)


STOPS = [
    *[("on_train_batch_end", count) for count in (1, 3, 5, 6, 7, 10, 15)],
    *[("on_train_batch_start", count) for count in (1, 6, 8, 10)],
    *[(hook, count) for hook in ("on_train_epoch_start", "on_train_epoch_end") for count in (1, 2, 3)],
    ("on_validation_end", 1),
    ("on_validation_end", 3),
    ("on_validation_batch_end", 3),
]


@pytest.mark.parametrize(("namespace", "accumulate"), list(zip(NAMESPACES, (3, 1), strict=True)))
@pytest.mark.parametrize(("hook", "count"), STOPS)
def test_every_stopping_point_gives_the_same_weights_and_rows(tmp_path, namespace, accumulate, hook, count):
    project = Project(tmp_path, namespace, accumulate_grad_batches=accumulate)
    log = project.check_crash_at(hook, count)
    assert project.log == log


VARIANTS = {
    "validation inside epochs": {"val_check_interval": 2},
    "validation every other epoch": {"check_val_every_n_epoch": 2},
    "a limit on batches": {"limit_train_batches": 4},
    "manual optimisation": {"manual": True},
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("stop", [("on_train_batch_end", 3), ("on_train_batch_end", 8), ("on_train_epoch_end", 2)])
def test_other_trainers_and_loaders(tmp_path, variant, stop):
    project = Project(tmp_path, **VARIANTS[variant])
    log = project.check_crash_at(*stop)
    assert project.log == log


@pytest.mark.parametrize(("namespace", "steps"), list(zip(NAMESPACES * 2, (3, 5, 7), strict=False)))
@pytest.mark.parametrize("saver", ["after the fit", "ModelCheckpoint", "last.ckpt"])
def test_max_steps_can_be_raised(tmp_path, namespace, steps, saver):
    project = Project(tmp_path, namespace, max_epochs=-1, max_steps=15)
    weights, log = project.reference()
    project.fit(max_steps=steps, enable_checkpointing=True)
    project.trainer.save_checkpoint(tmp_path / "after.ckpt")
    path = {
        "after the fit": tmp_path / "after.ckpt",
        "ModelCheckpoint": project.trainer.checkpoint_callback.best_model_path,
    }
    path["last.ckpt"] = next(tmp_path.rglob("last.ckpt"))
    assert_same(project.fit(seed=1, ckpt_path=path[saver]), weights)
    assert project.log[-8:] == log[-8:]
    assert all(row in project.log for row in log)


@pytest.mark.parametrize("count", [3, 5, 7])
def test_should_stop_can_be_resumed(tmp_path, count):
    project = Project(tmp_path, accumulate_grad_batches=2)
    weights, _ = project.reference()
    project.fit(project.at("on_train_batch_end", count, lambda trainer: setattr(trainer, "should_stop", True)))
    project.trainer.save_checkpoint(tmp_path / "after.ckpt")
    assert_same(project.fit(seed=1, ckpt_path=tmp_path / "after.ckpt"), weights)


@pytest.mark.parametrize("every", [{"every_n_train_steps": 1}, {"every_n_epochs": 1, "save_on_train_epoch_end": False}])
def test_every_file_that_model_checkpoint_writes(tmp_path, every):
    project = Project(tmp_path, max_epochs=2)
    weights, _ = project.reference()
    project.fit(
        project.lightning.callbacks.ModelCheckpoint(tmp_path, save_top_k=-1, **every), enable_checkpointing=True
    )
    files = list(tmp_path.glob("epoch*.ckpt"))
    assert len(files) in (2, 10)
    for file in files:
        assert_same(project.fit(seed=1, ckpt_path=file), weights)


@pytest.mark.parametrize("stop", [("on_train_batch_end", 7), ("on_train_epoch_end", 2), ("on_validation_end", 2)])
def test_what_an_epochs_start_has_set_is_restored(tmp_path, stop):
    def freeze(trainer, model):
        if trainer.current_epoch == 1:
            model.net[0].requires_grad_(False)
            model.net[1].eval()

    project = Project(tmp_path)
    kinds = project.lightning.callbacks
    project.callbacks = lambda: [
        kinds.GradientAccumulationScheduler({0: 1, 1: 3}),
        kinds.LambdaCallback(on_train_epoch_start=freeze),
    ]
    project.check_crash_at(*stop)


def test_a_plain_checkpoint_resumes_with_a_warning(tmp_path):
    project = Project(tmp_path)
    with pytest.raises(Crash):
        project.fit(project.at("on_train_epoch_end", 1, project.save_and_crash), ours=False)
    with pytest.warns(InexactResumeWarning, match="not saved by InterventionStrategy"):
        project.fit(ckpt_path=tmp_path / "stop.ckpt")
    assert project.trainer.global_step == 15


def test_a_second_fit_goes_on_as_lightnings_does(tmp_path):
    results = []
    for ours in (False, True):
        project = Project(tmp_path, max_epochs=1)
        project.fit(ours=ours)
        project.trainer.fit_loop.max_epochs = 2
        project.trainer.fit(project.trainer.lightning_module, loader(), loader(16, shuffle=False))
        results.append(project.trainer.lightning_module.state_dict())
    assert_same(*results)


@pytest.mark.parametrize("bar", ["TQDMProgressBar", "RichProgressBar"])
@pytest.mark.parametrize("stop", [("on_train_batch_end", 7), ("on_validation_end", 1), ("on_train_epoch_end", 1)])
def test_progress_bars_survive_a_resume(tmp_path, bar, stop):
    project = Project(tmp_path, enable_progress_bar=True)
    weights, _ = project.reference()
    make = getattr(project.lightning.callbacks, bar)
    with pytest.raises(Crash):
        project.fit(project.at(*stop, project.save_and_crash), make())
    assert_same(project.fit(project.at(stop[0], 0, None), make(), ckpt_path=tmp_path / "stop.ckpt"), weights)


def test_a_checkpoint_from_inside_a_step_says_so(tmp_path):
    ((_, (said,)),) = Project(tmp_path).resumes_from(("on_before_optimizer_step", 7)).values()
    assert "inside a training step" in said


@pytest.mark.parametrize("stop", [("on_train_batch_end", 7), ("on_validation_end", 2), ("on_train_epoch_end", 2)])
def test_a_checkpoint_saved_after_a_hook_has_raised_goes_on_with_that_hook(tmp_path, stop):
    def crash(trainer):
        raise Crash

    project = Project(tmp_path)
    weights, log = project.reference()
    project.callbacks = lambda: [project.lightning.callbacks.OnExceptionCheckpoint(tmp_path, "raised")]
    with pytest.raises(Crash):
        project.fit(project.at(*stop, crash), enable_checkpointing=True)
    resumed = project.fit(project.at(stop[0], 0, None), seed=1, ckpt_path="last", enable_checkpointing=True)
    assert_same(resumed, weights)
    assert project.log == log


def test_a_hook_that_the_users_code_calls_is_no_stage(tmp_path):
    def end_and_save(trainer):
        trainer.lightning_module.on_train_epoch_end()
        project.save_and_crash(trainer)

    project = Project(tmp_path)
    weights, _ = project.reference()
    with pytest.raises(Crash):
        project.fit(project.at("on_train_batch_start", 8, end_and_save))
    assert_same(project.fit(seed=1, ckpt_path=tmp_path / "stop.ckpt"), weights)


def test_a_copy_made_during_the_fit_has_its_own_hooks_and_none_of_the_strategys(tmp_path):
    project, copies = Project(tmp_path, max_epochs=1), []
    project.fit(project.at("on_train_batch_start", 1, lambda t: copies.append(copy.deepcopy(t.lightning_module))))
    assert copies[0].on_train_batch_end.func.__self__ is copies[0]
    assert "on_train_batch_end" not in vars(project.trainer.lightning_module)
