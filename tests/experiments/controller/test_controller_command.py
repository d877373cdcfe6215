"""`interventions controller`, at a small size."""

import json
import shutil

import pytest
from repair_support import STORED

from lightning_interventions.cli import main
from lightning_interventions.errors import NewerFormatError
from lightning_interventions.experiments.controller import run
from lightning_interventions.experiments.controller.page import summary
from lightning_interventions.machine_repair.learned.gates import GateResult
from lightning_interventions.report.folder import write_report

SMALL = [
    *("controller", "seed=10", "arms=[full,shuffled]", "epochs=2", "cycles=2", "lr=0.03", "progress_bar=false"),
    *("train.count=128", "unseen.count=16", "larger.count=2", "gates.deep_faults=4", "gates.audited=64"),
    *(f"{name}.{size}" for name in ("train", "unseen") for size in ("faults=1", "withheld=1", "traces=50")),
]


def test_a_fit_learns_from_aligned_consequences_and_is_not_repeated(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run, "check_gates", lambda *_: [GateResult("Tested elsewhere", True)])
    main([*SMALL, f"out={tmp_path}"])
    assert "departs from the protocol" in capsys.readouterr().out and (tmp_path / "report.html").exists()
    stored = (tmp_path / "controller.json").read_bytes()
    damaged = {each["contender"]: each["scores"]["unseen"]["damaged"] for each in json.loads(stored)["results"]}
    assert damaged["solver"] == 1 and damaged["full"] > damaged["shuffled"] + 0.3

    monkeypatch.delattr(run, "ControllerModule")
    (tmp_path / "controller.json").unlink()
    for name in ("tables", "figures"):
        shutil.rmtree(tmp_path / name)
    (tmp_path / "report.html").unlink()
    main([*SMALL, f"out={tmp_path}"])
    assert json.loads((tmp_path / "controller.json").read_bytes())["results"] == json.loads(stored)["results"]
    with pytest.raises(SystemExit, match="2"):
        main([*SMALL, "width=8", f"out={tmp_path}"])
    assert "width was 16 and is 8" in capsys.readouterr().err
    with pytest.raises(NameError, match="ControllerModule"):  # so it fits again
        main([*SMALL, "fresh=true", f"out={tmp_path}"])
    assert {"fits", "controller.json", "report.html"} <= {file.name for file in (tmp_path / "set-aside-1").iterdir()}


def test_a_failed_gate_stops_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run, "check_gates", lambda *_: [GateResult("Rows hold", False)])
    with pytest.raises(SystemExit, match="2"):
        main([*SMALL, f"out={tmp_path}"])
    assert "Not so: Rows hold" in capsys.readouterr().err and not (tmp_path / "fits").exists()


def test_the_stored_comparison_opens_whole_and_a_newer_one_is_refused(tmp_path):
    shutil.copytree(STORED / "controller", tmp_path, dirs_exist_ok=True)
    assert "Mechanics gates" in write_report(tmp_path).read_text()
    assert "departs" not in summary(tmp_path) and "beats the non-learned search" in summary(tmp_path)
    stored = json.loads((tmp_path / "controller.json").read_bytes())
    next(each for each in stored["results"] if each["contender"] == "full")["scores"]["unseen"]["exact"] = 0
    (tmp_path / "controller.json").write_text(json.dumps(stored))
    assert "neither beats nor loses to" in summary(tmp_path)
    (tmp_path / "controller.json").write_text(json.dumps(stored | {"format_version": 2}))
    with pytest.raises(NewerFormatError):
        write_report(tmp_path)
