import subprocess
import sys

import numpy as np
import pytest
from scipy.stats import binom

from lightning_interventions.errors import InterventionError
from lightning_interventions.evidence import (
    Calibration,
    accuracy_radius,
    contrast_radius,
    improvement_per_displacement,
    match,
    rank,
    shared_targets,
)


def test_the_radius_of_the_published_grid():
    assert accuracy_radius(31, 4000, 0.05) == pytest.approx(0.029839, abs=5e-7)


@pytest.mark.parametrize(("count", "examples", "delta"), [(1, 50, 0.05), (31, 4000, 0.05), (200, 300, 0.2)])
def test_the_radii_cover_all_estimates_at_once_and_not_by_far(count, examples, delta):
    # Fair coins are the worst case, and a contrast of one against its opposite doubles the error.
    errors = np.abs(np.random.default_rng(0).binomial(examples, 0.5, size=(4000, count)) / examples - 0.5).max(1)
    for worst, radius in ((errors, accuracy_radius), (2 * errors, contrast_radius)):
        assert (
            (worst > radius(count, examples, delta)).mean()
            <= delta
            < (worst > 0.6 * radius(count, examples, delta)).mean()
        )
    exactly = 2 * binom.sf(examples * (0.5 + accuracy_radius(count, examples, delta)), examples, 0.5)
    assert count * exactly <= delta


def test_equal_accuracies_are_rarely_ranked():
    estimates = np.random.default_rng(0).binomial(400, 0.5, size=(2000, 10)) / 400
    radius = accuracy_radius(10, 400, 0.05)
    assert np.mean([rank(row.max(), row.min(), radius).verdict == "certified" for row in estimates]) <= 0.05


def test_a_ranking_must_clear_both_radii_and_any_calibration():
    assert rank(0.5, 0.75, (0.125, 0.0625)).verdict == "certified"
    assert rank(0.5, 0.75, 0.125).verdict == "not resolved"
    declared = rank(0.5, 0.75, 0.0625, Calibration(tolerance=0.01, slopes=(4, 6), errors=(0.01, 0.02)))
    assert (declared.verdict, declared.difference, declared.allowance) == ("not resolved", -0.25, pytest.approx(0.255))


def test_the_nearest_candidate_is_chosen_and_the_first_among_equals():
    families = {"a": [0.001, 0.0021, 0.0019], "b": [0.00205, 0.002]}
    assert match(families, 0.002).chosen == {"a": 1, "b": 1}
    assert match(families | {"c": []}, 0.002).missing == ["c"]


def test_the_shared_ranges_are_exactly_the_targets_that_match():
    outcomes = []
    for seed in range(40):
        random = np.random.default_rng(seed)
        families = {name: random.uniform(1, 3, size=random.integers(1, 6)).tolist() for name in "abc"}
        ranges = shared_targets(families, 0.1)
        for target in random.uniform(0.8, 3.5, size=30).tolist():
            outcomes.append(any(low <= target <= high for low, high in ranges))
            assert outcomes[-1] == (match(families, target, 0.1).chosen is not None)
    assert 0.03 < np.mean(outcomes) < 0.9


def test_improvement_per_displacement_stays_within_its_error_and_is_undefined_at_zero():
    random = np.random.default_rng(0)
    for gain, moved, gain_error, moved_error in random.uniform([-0.9, 0.1, -0.1, -0.04], [0.9, 2, 0.1, 0.04], (500, 4)):
        errors = {"improvement_error": abs(gain_error), "displacement_error": abs(moved_error)}
        found = improvement_per_displacement(gain + gain_error, moved + moved_error, **errors)
        assert abs(found.value - gain / moved) <= found.error
    assert improvement_per_displacement(0.5, 0) is None
    assert improvement_per_displacement(0.5, 0.01, displacement_error=0.01) is None


@pytest.mark.parametrize(
    "call",
    [
        lambda: accuracy_radius(0, 100),
        lambda: accuracy_radius(3, 100, delta=1),
        lambda: rank(97, 84, 3),
        lambda: match({}, 1),
        lambda: match({"a": [float("nan")]}, 1),
        lambda: improvement_per_displacement(60, 0.1),
    ],
)
def test_bad_arguments_are_refused(call):
    with pytest.raises(InterventionError):
        call()


def test_the_statistics_the_checks_and_the_page_import_no_torch():
    code = (
        "import sys; from lightning_interventions.evidence import match, rank, accuracy_radius, paired_bounds;"
        "import lightning_interventions.experiments.study.command;"
        "import lightning_interventions.experiments.study.report.page;"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
