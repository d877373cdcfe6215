import csv
import json
import re
from html import unescape
from pathlib import Path

import pytest
from study_support import by_label, stored_model

from lightning_interventions import masks, modulations
from lightning_interventions.errors import NewerFormatError
from lightning_interventions.experiments.study.report.comparisons import seeds_table
from lightning_interventions.experiments.study.report.stored_study import Study
from lightning_interventions.experiments.study.report.verdicts import verdicts
from lightning_interventions.report import write_report
from lightning_interventions.reproducibility.digest import digest

STORED = Path(__file__).parents[2] / "stored" / "v1" / "study"
NAME = "=1+<script>α</script>"  # noqa: RUF001


@pytest.fixture
def results():
    return json.loads((STORED / "study.json").read_text())


def report(folder, results):
    (folder / "study.json").write_text(json.dumps(results))
    return write_report(folder).read_text()


def table(folder, name):
    with (folder / "tables" / f"{name}.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_a_stored_study_gives_a_whole_page_on_which_names_stay_text(tmp_path, results):
    results["model"] = by_label(results)["modulation damping=0.7 epochs=2"]["label"] = NAME
    page = report(tmp_path, results)
    assert "<script" not in page and NAME in unescape(page)
    assert all(address.startswith("data:") for address in re.findall(r'(?:src|href)="([^"]*)', page))
    figures = {
        f"{name}.{kind}" for name in ("stress", "displacement", "challenge", "certificates") for kind in ("pdf", "svg")
    }
    assert {path.name for path in (tmp_path / "figures").iterdir()} == figures
    assert f"'{NAME}" in [row["candidate"] for row in table(tmp_path, "budget")]
    stored = [each["acute"]["combined"] for each in results["candidates"]]
    assert [float(row["combined"]) for row in table(tmp_path, "candidates")] == stored
    for name in ("budget", "cost"):
        assert {row["candidate"] for row in table(tmp_path, "matched")} < {
            r["candidate"] for r in table(tmp_path, name)
        }
    assert [row["verdict"] for row in table(tmp_path, "matches")] == ["matched"] * 3
    assert [float(row["displacement"]) for row in table(tmp_path, "matched")] == pytest.approx([0.004] * 3, rel=0.05)


def test_a_stored_candidate_opens_with_its_masks_and_modulation(results):
    candidate = by_label(results)["modulation damping=0.7 epochs=2"]
    model = stored_model(STORED, candidate)
    assert digest(model.parameters()) == candidate["weights_sha256"]
    assert sum(int(mask.sum()) for mask in masks(model).values()) == 512
    assert set(modulations(model).values()) == {(0.7, "tanh")}


def test_a_newer_study_is_refused(tmp_path, results):
    with pytest.raises(NewerFormatError):
        report(tmp_path, results | {"format_version": 3})


def test_a_sentence_counts_the_seeds_in_which_each_order_is_certified(results):
    def ranking(second, verdict, difference):
        where = {"target": None, "outcome": "acute.extreme", "families": ["regrowth", second]}
        return where | {"verdict": verdict, "difference": difference}

    results["shared_targets"] = [{"seed": seed, "ranges": []} for seed in range(3)]
    results["rankings"] = [ranking("noise", "certified", -0.5)] * 3
    results["rankings"] += [ranking("modulation", "certified", 0.5), *[ranking("modulation", "not resolved", 0.01)] * 2]
    assert verdicts(Study(results))[-1].text == (
        "Between checkpoints at unequal budgets, under extreme stress. Certified in 3 of 3 seeds: noise above "
        "regrowth. Certified in 1 of 3 seeds: regrowth above modulation. Not resolved in 2 of 3 seeds: regrowth "
        "against modulation."
    )


def test_only_a_calibration_ranks_families_at_the_target_itself(results):
    assert verdicts(Study(results))[1].text.startswith("Between the checkpoints matched to 0.004,")
    results["config"]["calibration"]["slope"] = 1
    assert verdicts(Study(results))[1].text.startswith("By the declared calibration, at displacement 0.004,")


def test_the_page_follows_the_norm_the_layers_and_the_data_of_the_study(tmp_path, results):
    results["config"] |= {"match_on": "rms_displacement", "epochs": 0, "exclude": "head", "data": {"name": "own"}}
    assert "taken as given and pruned to 80.0% sparsity of the chosen layers" in report(tmp_path, results)
    stored = [each["budget"]["rms_displacement"] for each in results["candidates"]]
    assert [float(row["displacement"]) for row in table(tmp_path, "candidates")] == stored
    assert {float(row["displacement"]) for row in table(tmp_path, "matched")} < set(stored)
    assert "on this one held-out sample" in seeds_table(Study(results)).caption
