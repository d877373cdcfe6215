"""`train.py` on a GPU's tuned path, against the same run in eager code on that GPU."""

from contextlib import nullcontext

import pytest
import torch
from pytorch_lightning.callbacks import Callback, LambdaCallback
from run_support import ROOT, stopped, tiny_run

from lightning_interventions.errors import InterventionError
from lightning_interventions.execution import graph
from lightning_interventions.experiments.train.formats import MANIFEST
from lightning_interventions.rules import FeedbackRule, KolenPollack, StepRule, rule_of

METHODS = sorted(path.stem for path in (ROOT / "conf/method").glob("*.yaml"))
CALLBACKS = sorted(path.stem for path in (ROOT / "conf/callbacks").glob("*.yaml"))
ON_A_RESNET = ["bp", "dfa", "kp", "dynamic"]
# Three batches an epoch, the last one short.
SHORT = ["epochs=2", "data.train_size=40", "data.test_size=16", "diagnostics.points=1"]
MLP = ["model=mlp", "model.widths=[24,24]", "depth=20"]
TOGETHER = ["callbacks=[rigl,noise,modulation]"]
# A ReLU whose input rounds to the other side of zero moves a whole update by about this much.
TOLERANCE = 1e-2


def run(gpu, folder, *overrides):
    """The record, how far the weights moved, and whether the rule may be replayed."""
    seen = []

    def note(_, model):
        assert all(parameter.device == gpu.device for parameter in model.parameters())
        weights = torch.cat([parameter.detach().flatten().cpu() for parameter in model.parameters()])
        seen.append((weights, rule_of(model.network)))

    with gpu.in_use():
        observer = LambdaCallback(on_train_epoch_start=note, on_train_end=note)
        record = tiny_run(folder, *SHORT, f"hardware={gpu.hardware}", *overrides, observers=[observer])
        assert record["status"] == "finished"
        return record, seen[-1][0] - seen[0][0], seen[0][1].capturable


def assert_tuned_is_eager(gpu, folder, *overrides, tolerance=TOLERANCE):
    tuned, found, is_capturable = run(gpu, folder / "tuned", "execution=tuned", *overrides)
    eager, expected, _ = run(gpu, folder / "eager", "execution=eager", *overrides)
    assert tuned["execution"]["cuda_graph"] == (is_capturable and "precision=16-mixed" not in overrides)
    assert (found - expected).norm() < tolerance * expected.norm()
    assert tuned["sparsity"] == eager["sparsity"]
    assert tuned["counters"] | {"peak_memory_bytes": 0} == eager["counters"] | {"peak_memory_bytes": 0}
    return tuned["execution"]


@pytest.mark.parametrize("method", METHODS)
def test_every_rule_with_pruning_regrowth_noise_and_modulation(gpu, tmp_path, method):
    assert_tuned_is_eager(gpu, tmp_path, *MLP, f"method={method}", *TOGETHER)


@pytest.mark.parametrize("callbacks", CALLBACKS)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_every_rule_with_each_callback(gpu, tmp_path, method, callbacks):
    assert_tuned_is_eager(gpu, tmp_path, *MLP, f"method={method}", f"callbacks={callbacks}")


@pytest.mark.parametrize("method", ON_A_RESNET)
@pytest.mark.sampled(0)
def test_a_resnet_under_the_fused_kernels(gpu, tmp_path, method):
    path = assert_tuned_is_eager(gpu, tmp_path, f"method={method}", "epochs=1", "lr=1e-3")
    assert path["compiled"] == (gpu.capability >= (7, 0))
    assert path["channels_last"] == (gpu.capability >= (8, 0))


def test_in_fp32_a_network_that_needs_cudnn_keeps_its_layout(gpu, tmp_path):
    path = assert_tuned_is_eager(gpu, tmp_path, "model=vgg", "model.widths=[16,24]", "depth=20", "epochs=1", "lr=1e-3")
    assert not path["channels_last"]


@pytest.mark.parametrize(
    "keys",
    [
        [*MLP, "method=dynamic", "diagnostics.audit_every=3"],
        [*MLP, "method=bp", "momentum=0", "schedule=cosine"],
        ["method=dynamic", "precision=bf16-mixed", "diagnostics.audit_every=3"],
        ["method=dfa"],
    ],
    ids=" ".join,
)
@pytest.mark.sampled(1)
def test_replaying_the_optimizer_and_the_audit_changes_no_bit(gpu, tmp_path, monkeypatch, keys):
    """A callback, even one that only watches, makes a run step and audit in the ordinary way."""
    steps, step = [], torch.optim.SGD._init_group
    monkeypatch.setattr(torch.optim.SGD, "_init_group", lambda *args: (steps.append(1), step(*args))[1])
    keys = [*keys, "execution=tuned", "batch_size=7", "epochs=4"]
    ordinary, *_ = run(gpu, tmp_path / "ordinary", *keys, f"+callbacks.own._target_={__name__}.Watching")
    ordinary_steps = len(steps)
    replayed, *_ = run(gpu, tmp_path / "replayed", *keys)
    assert replayed["weights_sha256"] == ordinary["weights_sha256"]
    assert replayed["diagnostics"] == ordinary["diagnostics"]
    assert (len(steps) < 2 * ordinary_steps) == ("schedule=cosine" not in keys)


@pytest.mark.parametrize(
    ("precision", "method"),
    [(precision, method) for precision in ("bf16-mixed", "16-mixed", "tf32") for method in ("dynamic", "dfa")],
)
@pytest.mark.sampled(1)
def test_a_lower_precision_is_channels_last_on_tensor_cores(gpu, tmp_path, precision, method):
    if gpu.capability < ((7, 0) if precision == "16-mixed" else (8, 0)):
        pytest.skip("This GPU has no tensor cores for it.")
    keys = (f"precision={precision}", f"method={method}", "epochs=1", "lr=1e-3")
    path = assert_tuned_is_eager(gpu, tmp_path, *keys, tolerance=0.2)
    assert path["channels_last"] and path["compiled"]


@pytest.mark.parametrize(
    "keys",
    [
        [*MLP, "method=kp", *TOGETHER],
        ["method=dynamic", "batch_size=5"],
        ["method=dynamic", "callbacks=rigl"],
        ["method=dfa", "callbacks=noise"],
        ["method=kp", "precision=bf16-mixed", "callbacks=modulation"],
        [*MLP, "precision=16-mixed", "accumulate=2"],
    ],
    ids=" ".join,
)
@pytest.mark.sampled(1)
def test_a_resume_is_exact(gpu, tmp_path, keys):
    keys = [*SHORT, f"hardware={gpu.hardware}", "execution=tuned", *keys]
    with gpu.in_use():
        whole = tiny_run(tmp_path / "whole", *keys)
        stopped(tmp_path / "parts", *keys, after=4)
        parts = tiny_run(tmp_path / "parts", *keys)
    assert len(parts["resumes"]) == 1
    assert parts["weights_sha256"] == whole["weights_sha256"]


def test_the_warm_up_captures_in_the_runs_precision_so_that_no_step_does(gpu, tmp_path, monkeypatch):
    captures, before_steps, record = [], [], graph.GraphedLoss._record
    monkeypatch.setattr(graph.GraphedLoss, "_record", lambda *args: (captures.append(args[-1]), record(*args))[1])
    observer = LambdaCallback(on_train_batch_start=lambda *_: before_steps.append(len(captures)))
    with gpu.in_use():
        keys = (*MLP, *SHORT, f"hardware={gpu.hardware}", "execution=tuned", "precision=bf16-mixed")
        tiny_run(tmp_path, *keys, observers=[observer])
    assert captures == [torch.bfloat16] * 2 and set(before_steps) == {2}


@pytest.mark.parametrize(
    "keys", [["method=bp"], ["method=dynamic"], ["method=kp", "callbacks=[static,noise]"]], ids=str
)
def test_an_ordinary_step_never_makes_the_host_wait_for_the_gpu(gpu, tmp_path, keys):
    """Or the host could not prepare a step while the GPU computes the one before."""
    watched = []

    def watch(trainer, *_):
        watched.append(trainer.global_step in (3, 4))
        torch.cuda.set_sync_debug_mode("error" if watched[-1] else "default")

    keys = [*MLP, *SHORT, f"hardware={gpu.hardware}", "execution=tuned", "epochs=1", "batch_size=5", *keys]
    with gpu.in_use():
        try:
            tiny_run(tmp_path, *keys, "diagnostics.points=0", observers=[LambdaCallback(on_train_batch_start=watch)])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum(watched) == 2


def test_images_that_do_not_fit_on_the_gpu_train_to_the_same_weights(gpu, tmp_path, monkeypatch):
    resident, *_ = run(gpu, tmp_path / "resident", *MLP)
    monkeypatch.setattr("lightning_interventions.data.datamodule.MAX_DEVICE_MEMORY_FRACTION", 0)
    assert run(gpu, tmp_path / "sent", *MLP)[0]["weights_sha256"] == resident["weights_sha256"]


class Fading(Callback):
    """Scales the logits by a Python number, which a replay would hold at its first value."""

    def on_train_start(self, trainer, model):
        model.network.register_forward_hook(lambda _, __, logits: logits * 0.5**trainer.global_step)


class Watching(Callback):
    capturable = True


class OwnRule(KolenPollack):
    """What its base class says of itself does not count."""


@pytest.mark.parametrize(
    ("keys", "is_replayed"),
    [
        ([f"+callbacks.own._target_={__name__}.Fading"], False),
        ([f"+callbacks.own._target_={__name__}.Watching"], True),
        (["method=kp", f"method.rule._target_={__name__}.OwnRule"], False),
    ],
)
@pytest.mark.sampled(2)
def test_a_users_rule_or_callback_is_replayed_only_if_it_says_that_it_may_be(gpu, tmp_path, keys, is_replayed):
    record, found, _ = run(gpu, tmp_path / "tuned", *MLP, *keys, "execution=tuned")
    _, expected, _ = run(gpu, tmp_path / "eager", *MLP, *keys, "execution=eager")
    assert (found - expected).norm() < TOLERANCE * expected.norm()
    assert record["execution"]["cuda_graph"] == is_replayed


class Averaging(FeedbackRule):
    """Its feedback is the mean of all the weights that it has met, kept in state that its first pass makes."""

    capturable = True

    def feedback(self, layer):
        name = "x".join(map(str, layer.weight.shape))
        self.saved[f"count.{name}"] = self.saved.get(f"count.{name}", 0) + layer.weight.new_ones(())
        total = self.saved.setdefault(f"total.{name}", torch.zeros_like(layer.weight)).add_(layer.weight.detach())
        return total / self.saved[f"count.{name}"]


def test_a_replayed_rules_state_holds_the_training_steps_and_no_trial(gpu, tmp_path):
    keys = [*MLP, "method=fa", f"method.rule._target_={__name__}.Averaging"]
    assert_tuned_is_eager(gpu, tmp_path, *keys)
    keys += [*SHORT, f"hardware={gpu.hardware}", "execution=tuned"]
    with gpu.in_use():
        stopped(tmp_path / "parts", *keys, after=1)
        tiny_run(tmp_path / "parts", *keys)
    eager, tuned, parts = (
        torch.load(tmp_path / name / "checkpoints/last.ckpt", "cpu", weights_only=False)["state_dict"]
        for name in ("eager", "tuned", "parts")
    )
    assert eager["network.rule_state__count__24x24"] == tuned["network.rule_state__count__24x24"] == 6
    torch.testing.assert_close(parts, tuned, rtol=0, atol=0)


class OwnStep(StepRule):
    capturable = True

    def update(self, model, inputs, labels, loss):
        outputs = model(inputs)
        return outputs, [loss(outputs)]


def test_a_rule_that_owns_the_step_trains_without_a_graph_whatever_it_says(gpu, tmp_path):
    record, *_ = run(gpu, tmp_path, *MLP, f"method.rule._target_={__name__}.OwnStep", "execution=tuned")
    assert not record["execution"]["cuda_graph"]


def test_an_optimizer_and_an_audit_that_cannot_be_captured_run_in_the_ordinary_way(gpu, tmp_path, monkeypatch):
    keys = [*MLP, "method=dynamic", "diagnostics.audit_every=3", "execution=tuned", "batch_size=7"]
    replayed, *_ = run(gpu, tmp_path / "replayed", *keys)
    refused, capture = [], graph.capture_cuda

    def capture_only_the_loss(step, *warm_up_steps):
        if "GraphedLoss" in step.__qualname__:
            return capture(step, *warm_up_steps)
        refused.append(step.__qualname__)
        raise torch.OutOfMemoryError("Tried to allocate 2.00 GiB")

    monkeypatch.setattr(graph, "capture_cuda", capture_only_the_loss)
    ordinary, *_ = run(gpu, tmp_path / "ordinary", *keys)
    assert {name.split(".")[0] for name in refused} == {"SGD", "GraphedAudit"}
    assert all(ordinary[key] == replayed[key] for key in ("execution", "weights_sha256", "diagnostics"))


def spoilt_by(error):
    """As when a capture ends after an error inside it."""
    spoilt = RuntimeError("CUDA error: operation failed due to a previous error during capture")
    spoilt.__context__ = error
    return spoilt


@pytest.mark.parametrize(
    ("error", "is_memory"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2.00 GiB"), True),
        (spoilt_by(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")), True),
        (spoilt_by(RuntimeError("CUDA error: operation not permitted when stream is capturing")), False),
    ],
)
def test_a_failed_capture_changes_the_path_unless_memory_ran_out(gpu, tmp_path, monkeypatch, error, is_memory):
    def fail(*_, **__):
        raise error

    with gpu.in_use(), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "graph", fail)
        with pytest.raises(InterventionError, match="ran out of memory") if is_memory else nullcontext():
            tiny_run(tmp_path, *MLP, *SHORT, f"hardware={gpu.hardware}", "execution=tuned")
    assert MANIFEST.read(tmp_path)["execution"]["cuda_graph"] == is_memory
