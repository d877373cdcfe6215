import multiprocessing
import os
import pickle
import signal

import pytest
from foreign_project import loader
from resume_support import MUST_BE_EXACT, Project, assert_same

from lightning_interventions.strategy import Interrupted

pytestmark = MUST_BE_EXACT


def terminate(*_):
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("count", [2, 5, 15])
def test_a_signal_saves_and_exits_non_zero(tmp_path, number, count):
    project = Project(tmp_path, accumulate_grad_batches=3)
    weights, log = project.reference()
    handler = signal.getsignal(number)
    with pytest.raises(SystemExit) as stop:
        project.fit(project.at("on_after_backward", count, lambda _: os.kill(os.getpid(), number)))
    assert stop.value.code == 128 + number
    assert signal.getsignal(number) is handler
    assert_same(project.fit(seed=1, ckpt_path=tmp_path / "checkpoints" / "last.ckpt"), weights)
    assert project.log == log


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_train_epoch_start"])
def test_a_signal_that_also_ends_the_workers_still_saves(tmp_path, hook):
    def signal_the_job(_):
        os.kill(os.getpid(), signal.SIGTERM)
        for worker in multiprocessing.active_children():
            worker.kill()
            worker.join()

    project = Project(tmp_path, data=lambda: loader(num_workers=1))
    weights, _ = project.reference()
    with pytest.raises(SystemExit, match="143"):
        project.fit(project.at(hook, 1, signal_the_job))
    assert_same(project.fit(ckpt_path=tmp_path / "checkpoints" / "last.ckpt"), weights)


def test_a_signal_during_the_sanity_check_is_not_lost(tmp_path):
    project = Project(tmp_path)
    terminate = project.lightning.callbacks.LambdaCallback(
        on_sanity_check_start=lambda *_: os.kill(os.getpid(), signal.SIGTERM)
    )
    with pytest.raises(SystemExit, match="143"):
        project.fit(terminate)
    assert (tmp_path / "checkpoints" / "last.ckpt").exists()


def test_a_signal_after_the_last_epoch_is_not_lost(tmp_path):
    project = Project(tmp_path, max_epochs=1)
    with pytest.raises(Interrupted, match="143"):
        project.fit(project.at("on_train_end", 1, terminate))
    assert (tmp_path / "checkpoints" / "last.ckpt").exists()


def test_sigterm_ends_an_evaluation_at_once(tmp_path):
    project, batches = Project(tmp_path, max_epochs=0), []
    count = project.lightning.callbacks.LambdaCallback(on_validation_batch_start=lambda *_: batches.append(1))
    project.fit(count, project.at("on_validation_batch_end", 2, terminate), num_sanity_val_steps=0)
    with pytest.raises(Interrupted, match="143"):
        project.trainer.validate(project.trainer.lightning_module, loader(shuffle=False))
    assert len(batches) == 2


def test_a_second_ctrl_c_does_not_wait(tmp_path):
    def press_twice(_):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)

    project = Project(tmp_path)
    with pytest.raises(Interrupted, match="130"):
        project.fit(project.at("on_after_backward", 2, press_twice))
    assert project.trainer.global_step == 1


def test_the_users_handler_is_called_and_every_handler_is_given_back(tmp_path):
    heard, project = [], Project(tmp_path)
    before = signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
    try:
        handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
        with pytest.raises(Interrupted):
            project.fit(project.at("on_after_backward", 2, terminate))
        assert {number: signal.getsignal(number) for number in handlers} == handlers
    finally:
        signal.signal(signal.SIGTERM, before)
    assert heard == [signal.SIGTERM]


def test_the_exit_status_crosses_processes():
    assert pickle.loads(pickle.dumps(Interrupted(signal.SIGTERM))).code == 143
