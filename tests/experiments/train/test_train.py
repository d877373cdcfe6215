import copy
import csv
import json
from unittest.mock import patch

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from run_support import ROOT, RULES, TINY, tiny_run, train_config
from torch._inductor import config as inductor_config

from lightning_interventions.execution.path import ExecutionPath
from lightning_interventions.experiments.panel.thresholds import thresholds
from lightning_interventions.experiments.train.builders import build_callbacks, build_rule
from lightning_interventions.experiments.train.protocol import INVARIANT_LIMITS, protocol_violations
from lightning_interventions.experiments.train.run import train
from lightning_interventions.layers.feedback import forward_parameters
from lightning_interventions.rules.conversion import RULES as BY_NAME

GROUPS = ("callbacks", "data", "experiment", "hardware", "logger", "method", "model", "optimizer", "schedule")
LEFT_OUT = ("gaussians", "grid", "headline", "sparse_training", "custom")  # the study's, or needing a _target_
FILES = [path for group in GROUPS for path in sorted(ROOT.glob(f"conf/{group}/*.yaml"))]
CHOICES = [f"{path.parent.name}={path.stem}" for path in FILES if path.stem not in LEFT_OUT]


@pytest.mark.parametrize("choice", CHOICES)
def test_every_config_composes_and_builds(choice):
    config = train_config(choice, *["data.root=images"] * (choice in ("data=folder", "data=npz")))
    assert type(build_rule(config)) is BY_NAME[config.method.name]
    assert len(build_callbacks(config)) == len(config.callbacks)


def test_one_seed_gives_every_method_the_same_start_batches_and_augmentation(tmp_path):
    def seen(*overrides):
        found = []
        watch = LambdaCallback(
            on_fit_start=lambda _, model: found.append(copy.deepcopy(forward_parameters(model.network))),
            on_train_batch_start=lambda _, __, batch, ___: found.append(batch),
        )
        tiny_run(tmp_path / "".join(overrides), "epochs=2", *overrides, observers=[watch])
        return found

    first = seen("method=bp")
    assert len(first) == 11
    for rule in RULES[1:]:
        torch.testing.assert_close(seen(f"method={rule}"), first, rtol=0, atol=0)
    other = seen("seed=11")
    assert not torch.equal(other[0]["stem.weight"], first[0]["stem.weight"])
    assert not torch.equal(other[1][0], first[1][0])


@pytest.mark.parametrize("overrides", [*([f"method={rule}"] for rule in RULES), ["method=dynamic", "callbacks=noise"]])
@pytest.mark.sampled(3)
def test_diagnostics_leave_the_weights_bit_identical(tmp_path, overrides):
    on = tiny_run(tmp_path / "on", *overrides, "diagnostics.alignment_every=3", "diagnostics.audit_every=2")
    off = tiny_run(tmp_path / "off", *overrides, "diagnostics.enabled=false")
    assert on["weights_sha256"] == off["weights_sha256"]
    assert [point["step"] for point in on["diagnostics"]["alignment_history"]] == [3, 6, 9, 12, 15, 18, 20]
    assert off["diagnostics"] == {}


def test_a_dynamic_runs_record_and_files(tmp_path):
    tested = []
    count = LambdaCallback(
        on_test_batch_end=lambda _, model, __, batch, ___: tested.append((model(batch[0]), batch[1]))
    )
    record = tiny_run(tmp_path, "method=dynamic", "diagnostics.audit_every=8", observers=[count])
    assert json.loads((tmp_path / "record.json").read_text()) == json.loads(json.dumps(record))
    logits, labels = map(torch.cat, zip(*tested, strict=True))
    assert (len(labels), record["test_accuracy"]) == (40, (logits.argmax(1) == labels).sum().item() / 40)
    assert all(record["diagnostics"][name] <= limit for name, limit in INVARIANT_LIMITS.items())
    assert {name: thresholds()["clauses"][name]["at_most"] for name in INVARIANT_LIMITS} == INVARIANT_LIMITS
    assert record["diagnostics"]["audited_steps"] == 4  # steps 1, 8, 16 and 20
    assert [point["epoch"] for point in record["diagnostics"]["feedback_cosine_history"]] == [1, 2, 3, 4]
    expected = {"examples": 288, "neutral_observations": 288, "predictor_examples": 64}
    expected |= {"task_loss_queries": 0, "test_evaluations": 1}
    assert record["counters"].items() >= expected.items()
    assert record["counters"]["macs_protocol"] / record["counters"]["macs_executed"] == pytest.approx(4 / 3, abs=0.01)
    with (tmp_path / "metrics.csv").open() as file:
        rates = [float(row["lr"]) for row in csv.DictReader(file) if row["lr"]]
    assert rates == pytest.approx([0.03, 0.03, 0.003, 0.0003])
    checkpoint = torch.load(tmp_path / "checkpoints" / "last.ckpt", weights_only=True)
    assert checkpoint["run"]["data"]["fingerprint"] == record["data"]["fingerprint"]
    assert checkpoint["run"].keys() >= {"config", "versions", "source", "execution"}


def test_dfa_has_the_protocols_two_learning_rates(tmp_path):
    rates = []
    look = LambdaCallback(on_train_start=lambda t, _: rates.extend(g["lr"] for g in t.optimizers[0].param_groups))
    tiny_run(tmp_path, "method=dfa", "lr=0.1", "epochs=1", observers=[look])
    assert rates == pytest.approx([0.03, 0.1])


@pytest.mark.parametrize("rule", ["bp", "dfa", "kp", "dynamic"])
@pytest.mark.sampled(2)
def test_each_method_learns(tmp_path, rule):
    config = train_config(
        "experiment=quickstart", "depth=8", "epochs=6", "lr=0.1", "progress_bar=false", f"method={rule}"
    )
    assert train(config.replace(out=str(tmp_path)))["test_accuracy"] > 0.6


def test_a_diverged_run_stops_and_its_record_says_so(tmp_path):
    record = tiny_run(tmp_path, "lr=1e30")
    assert (record["status"], record["test_accuracy"]) == ("diverged", None)
    assert record["counters"]["batches"] < 20 and record["counters"]["test_evaluations"] == 0
    assert "diverged" in record["protocol_violations"][-1]
    json.loads((tmp_path / "record.json").read_text(), parse_constant=pytest.fail)


def test_without_a_compiler_it_says_why_once_and_trains(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    keys = ["method=dynamic", "batch_size=17"]
    as_on_a_gpu = ExecutionPath(channels_last=True, fused_optimizer=True, compiled=True)
    with (
        patch("lightning_interventions.experiments.train.path.choose_path", return_value=as_on_a_gpu),
        inductor_config.patch({"cpp.cxx": (str(tmp_path / "no-compiler"),)}),
    ):
        record = tiny_run(tmp_path / "run", "execution=tuned", *keys)
    (said,) = [line for line in capsys.readouterr().err.splitlines() if "Compilation failed" in line]
    assert "No working C++ compiler" in said
    assert not record["execution"]["compiled"]
    uncompiled = ExecutionPath(fused_optimizer=True)
    with patch("lightning_interventions.experiments.train.path.choose_path", return_value=uncompiled):
        assert record["weights_sha256"] == tiny_run(tmp_path / "plain", *keys)["weights_sha256"]


def test_tensorboard_is_added_by_config(tmp_path):
    tiny_run(tmp_path, "logger=tensorboard", "epochs=1")
    assert list((tmp_path / "tensorboard").glob("events.*"))


def test_every_departure_from_the_protocol_is_listed():
    gpu = {"name": "NVIDIA GeForce GTX 1080", "index": 7}

    def violations(*overrides, **changes):
        config = train_config("method=dynamic", *overrides).stored()
        record = {
            "method": config["method"]["name"],
            "status": "finished",
            "config": config,
            "data": {"train_images": 50_000, "test_images": 10_000},
            "hardware": {"host": "timan107", "cards": [gpu], "visible_devices": "GPU-7"},
            "counters": {"peak_memory_bytes": 8 * 2**30},
            "source": {"sha256": "a", "dirty": False},
            "resumes": [],
        }
        return protocol_violations(record | {key: record[key] | change for key, change in changes.items()})

    assert violations() == violations("depth=56", "seed=14", "execution=eager") == []
    assert violations("epochs=199") == ["epochs is 199, where the protocol has 200."]
    for override in (
        "depth=44",
        "seed=9",
        "lr=0.2",
        "callbacks=noise",
        "method.rule.traffic_ratio=2",
        "data.flip=false",
    ):
        assert len(violations(override)) == 1, override
    for change in (
        {"data": {"train_images": 49_999}},
        {"hardware": {"cards": []}},
        {"hardware": {"cards": [gpu | {"index": 6}]}},
        {"hardware": {"cards": [gpu | {"name": "GeForce GTX 1080 Ti"}]}},
        {"hardware": {"visible_devices": None}},
        {"counters": {"peak_memory_bytes": 8 * 2**30 + 1}},
        {"source": {"dirty": True}},
    ):
        assert len(violations(**change)) == 1, change


def test_the_folder_follows_the_keys_that_affect_the_result():
    def folder(*overrides):
        return train_config(*TINY, *overrides).run_folder()

    assert folder() == folder("logger=tensorboard", "hardware=timan107", "progress_bar=true", "resume=true")
    assert folder() == folder("data.flip=true", "data.max_overlap=1")
    changes = [
        "seed=11",
        "lr=0.5",
        "method=kp",
        "callbacks=noise",
        "execution=eager",
        "data.train_size=99",
        "threads=1",
        "data.flip=false",
    ]
    assert len({folder(), *map(folder, changes)}) == len(changes) + 1
    assert folder("data=folder", "data.root=a") != folder("data=folder", "data.root=b")


@pytest.mark.parametrize("rule", ["bp", "kp"])
def test_every_rule_is_clipped_to_the_same_norm(tmp_path, rule):
    norms = []

    def measure(_, model, *__):
        norms.append(torch.cat([p.grad.flatten() for p in forward_parameters(model.network).values()]).norm().item())

    tiny_run(
        tmp_path, f"method={rule}", "clip_norm=0.01", "epochs=1", observers=[LambdaCallback(on_train_batch_end=measure)]
    )
    assert norms == pytest.approx([0.01] * 5, rel=1e-3)
