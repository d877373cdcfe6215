"""Each clause at its threshold, where it holds, and just past it, where it alone fails."""

import math

import numpy as np
import pytest
from panel_support import DEPTHS, EXAMPLES, SEEDS, passing_records, write_panel
from scipy import stats

from lightning_interventions.evidence.paired import paired_bounds
from lightning_interventions.experiments.panel.gate import judge

T = stats.t.ppf(0.95, 4)
# Five values with mean 0 whose one-sided bounds are -1 and 1.
UNIT = np.array([-2, -1, 0, 1, 2]) / (T * math.sqrt(0.5))


def accuracies(records, methods, depths, values):
    for method in methods.split():
        for depth in depths:
            for seed, value in zip(SEEDS, np.broadcast_to(values, 5), strict=True):
                records[method, depth, seed]["test_accuracy"] = float(value)


def alignments(records, depth, values):
    for seed, value in zip(SEEDS, np.broadcast_to(values, 5), strict=True):
        records["dynamic", depth, seed]["diagnostics"]["alignment"] = float(value)


def one(section, key, value, run=("dynamic", 32, 13)):
    return lambda records, past: records[run][section].update({key: value(past)})


def late_cosine(records, past):
    for point in records["dynamic", 20, 10]["diagnostics"]["feedback_cosine_history"][150:]:
        point["value"] = 0.97 - past * (point["epoch"] == 151)


def shortfall(records, past):
    accuracies(records, "bp", [56], 0.95 + past)


def retained(records, past):
    alignments(records, 20, 1.0)
    alignments(records, 56, 0.9 - past)


def macs(method, depth):
    return one("counters", "macs_protocol", lambda past: (4020 + bool(past)) * EXAMPLES, (method, depth, 11))


THREE = "bp kp dynamic"
# Each puts a clause on its threshold, plus `past` on the failing side.
CASES = {
    **{
        ("bp_accuracy", d): lambda r, past, d=d: (
            accuracies(r, THREE, [20], 0.9),
            accuracies(r, "kp dynamic", [d], 0.89 + 0.02 * (d == 56)),
            accuracies(r, "bp", [d], np.array([0.898, 0.899, 0.9, 0.901, 0.902]) - past),
            accuracies(r, "bp", [56] * (d != 56), 0.93),
        )
        for d in DEPTHS
    },
    **{
        ("lowest_dynamic_accuracy", d): lambda r, past, d=d: (
            [
                accuracies(
                    r, THREE, [each], [0.875 + 0.006 * (each > d) - 0.004 * (each < d), *[each / 2000 + 0.92] * 4]
                )
                for each in DEPTHS
            ],
            r["dynamic", d, 10].update(test_accuracy=0.87 - past),
        )
        for d in DEPTHS
    },
    **{
        (f"deficit_to_{m}", d): lambda r, past, m=m, d=d, gap=gap: [
            accuracies(r, m, [each], r["dynamic", each, 10]["test_accuracy"] + gap + past * (each == d))
            for each in DEPTHS
        ]
        for m, gap in (("bp", 0.02), ("kp", 0.015))
        for d in DEPTHS
    },
    **{
        (f"deficit_to_{m}_bound", d): lambda r, past, m=m, d=d, gap=gap: accuracies(
            r, m, [d], r["dynamic", d, 10]["test_accuracy"] + 0.005 + (gap - 0.005 + past) * UNIT
        )
        for m, gap in (("bp", 0.03), ("kp", 0.025))
        for d in DEPTHS
    },
    ("lead_over_dfa", 56): lambda r, past: accuracies(r, "dfa", [56], 0.92 + past),
    ("lead_over_dfa_bound", 56): lambda r, past: accuracies(r, "dfa", [56], 0.9 + (0.03 + past) * UNIT),
    ("depth_gain", None): lambda r, past: accuracies(r, THREE, [56], 0.925 - past),
    # A bound of exactly 0 is not a float that five gains can be made to hit.
    ("depth_gain_bound", None): lambda r, past: accuracies(r, THREE, [56], 0.93 + (0.01 - 1e-9 + past) * UNIT),
    ("seeds_that_gain", None): lambda r, past: accuracies(r, THREE, [56], [0.92, 0.92 if past else 0.94, *[0.94] * 3]),
    ("depth_gain_shortfall", None): shortfall,
    **{("alignment", d): lambda r, past, d=d: (alignments(r, 20, 0.9), alignments(r, d, 0.85 - past)) for d in DEPTHS},
    ("lowest_alignment", 56): lambda r, past: alignments(r, 56, [0.92, 0.92, 0.8 - past, 0.92, 0.92]),
    ("alignment_retained", None): retained,
    ("final_cosine", None): one("diagnostics", "feedback_cosine", lambda past: 0.98 - past),
    ("late_cosine", None): late_cosine,
    ("instruction_error", None): one("diagnostics", "instruction_error", lambda past: 1e-4 * (1 + past)),
    ("traffic_ratio", None): one("diagnostics", "traffic_ratio", lambda past: 1e-5 * (1 + past)),
    ("soma_slope", None): one("diagnostics", "soma_slope", lambda past: 1e-5 * (1 + past)),
    ("leakage", None): one("diagnostics", "leakage", lambda past: past * 1e-30),
    ("predictor_examples", None): one("counters", "predictor_examples", lambda past: 64 - bool(past)),
    ("neutral_observations", None): one("counters", "neutral_observations", lambda past: EXAMPLES + bool(past)),
    ("task_loss_queries", None): one("counters", "task_loss_queries", lambda past: int(bool(past))),
    **{(f"{method}_macs", depth): macs(method, depth) for method in ("kp", "dynamic") for depth in DEPTHS},
    ("projection_operations", None): one("counters", "projection_operations", lambda past: 1 - bool(past)),
    ("peak_memory", None): one("counters", "peak_memory_bytes", lambda past: 8 * 2**30 + bool(past), ("bp", 56, 10)),
    ("test_evaluations", None): one("counters", "test_evaluations", lambda past: 1 + bool(past), ("dfa", 20, 14)),
}


def clauses(result):
    return {(clause["name"], clause["depth"]): clause for clause in result["clauses"]}


def test_the_cases_cover_every_clause(tmp_path):
    result = judge(write_panel(tmp_path, passing_records()))
    assert result["verdict"] == "pass"
    assert clauses(result).keys() == CASES.keys()


@pytest.mark.parametrize("clause", CASES, ids=str)
def test_a_clause_holds_on_its_threshold_and_fails_alone_past_it(tmp_path, clause):
    results = []
    for past in (0, 1e-6):
        CASES[clause](records := passing_records(), past)
        results.append(judge(write_panel(tmp_path, records)))
    on, past = results
    assert (on["verdict"], past["verdict"], past["faults"]) == ("pass", "fail", [])
    assert clauses(on)[clause]["margin"] == pytest.approx(0, abs=2e-9 * (clause[0] == "depth_gain_bound"))
    assert [name for name, row in clauses(past).items() if row["state"] != "holds"] == [clause]
    assert clauses(past)[clause]["margin"] < 0


def test_no_gain_at_all_has_a_bound_of_exactly_zero_which_holds(tmp_path):
    accuracies(records := passing_records(), THREE, [56], 0.92)
    row = clauses(judge(write_panel(tmp_path, records)))["depth_gain_bound", None]
    assert (row["value"], row["state"]) == (0, "holds")


def test_a_missing_value_fails_its_clause(tmp_path):
    records = passing_records()
    del records["dynamic", 56, 12]["diagnostics"]["soma_slope"]
    del records["dynamic", 20, 12]["diagnostics"]["feedback_cosine_history"][170]
    found = clauses(judge(write_panel(tmp_path, records)))
    assert [name for (name, _), row in found.items() if row["state"] == "fails"] == ["late_cosine", "soma_slope"]


def test_differences_are_paired_by_seed(tmp_path):
    records, levels = passing_records(), np.array([0.90, 0.96, 0.92, 0.95, 0.91])
    ours = levels - [0.001, 0.004, 0.002, 0.0, 0.003]
    accuracies(records, "bp", [32], levels)
    accuracies(records, "dynamic", [32], ours)
    found = clauses(judge(write_panel(tmp_path, records)))["deficit_to_bp_bound", 32]
    assert found["value"] == pytest.approx(stats.ttest_rel(levels, ours, alternative="less").confidence_interval().high)


@pytest.mark.parametrize("count", [2, 3, 5, 40])
def test_bounds_agree_with_scipys_t_test(count):
    values = np.random.default_rng(count).normal(0.3, 2, count)
    bounds = paired_bounds(list(values))
    assert bounds.lower == pytest.approx(stats.ttest_1samp(values, 0, alternative="greater").confidence_interval().low)
    assert bounds.upper == pytest.approx(stats.ttest_1samp(values, 0, alternative="less").confidence_interval().high)


def test_five_pairs_use_the_tabulated_quantile():
    assert paired_bounds([-2, -1, 0, 1, 2]).upper / math.sqrt(0.5) == pytest.approx(2.131847, abs=1e-6)
    assert paired_bounds([1.0]).lower == -math.inf and math.isnan(paired_bounds([1.0, math.inf]).mean)
