"""The controller's lead over the non-learned search, on a fit that this test makes through the command."""

from functools import cache

from lightning_interventions.cli import main
from lightning_interventions.experiments.controller import run
from lightning_interventions.experiments.controller.results import RESULTS
from lightning_interventions.machine_repair.learned.gates import GateResult

# Smaller machines than the protocol's, with as many faults, so that a short fit is enough.
SIZES = ("states=6", "actions=2", "answers=2")
OPTIONS = [
    *("controller", "seed=10", "arms=[full]", "epochs=6", "batch_size=4", "lr=0.02", "progress_bar=false"),
    *("train.count=64", "unseen.count=32", "larger.count=1", "gates.deep_faults=1", "gates.audited=64"),
    *(f"{name}.{size}" for name in ("train", "unseen") for size in SIZES),
]
MIN_LEAD = 0.15  # rounding differs between processors, so this leaves room below the usual lead of about 0.4


def test_a_fitted_controller_beats_the_search_and_an_untrained_one_does_not(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run, "check_gates", lambda *_: [GateResult("Tested elsewhere", True)])
    monkeypatch.setattr(type(run.OUTPUT), "write_report", lambda *_: "")
    monkeypatch.setattr(run, "make_cases", cache(run.make_cases))
    monkeypatch.setattr(run, "baseline_scores", once_for_each_list(run.baseline_scores))

    def compare(name, *options):
        main([*OPTIONS, *options, f"out={tmp_path / name}"])
        exact = {
            each["contender"]: each["scores"]["unseen"]["exact"] for each in RESULTS.read(tmp_path / name)["results"]
        }
        return exact, capsys.readouterr().out

    exact, printed = compare("fitted", "arms=[full,shuffled]")
    assert exact["solver"] == 1 and exact["search"] > 0.25
    assert exact["full"] > exact["search"] + MIN_LEAD and "beats the non-learned search" in printed
    assert exact["shuffled"] < exact["search"]

    exact, printed = compare("untrained", "epochs=1", "batch_size=64", "lr=1e-12")
    assert exact["full"] < exact["search"] and "loses to the non-learned search" in printed


def once_for_each_list(function):
    results = {}
    return lambda cases: results.get(id(cases)) or results.setdefault(id(cases), function(cases))
