"""The contenders' names and scores, as the tables and figures show them."""

import math

from lightning_interventions.experiments.common.stored import Content

LABELS = {
    "solver": "solver (the ceiling)",
    "search": "non-learned search",
    "gradient": "gradient of agreement",
    "log_gradient": "gradient of likelihood",
    "full": "controller",
    "shuffled": "shuffled control",
    "one_step": "one-step",
    "commutative": "commutative",
    "unsigned": "unsigned",
    "fixed_cycle": "fixed-cycle",
    "widened": "widened",
}


def by_contender(stored: Content, test: str, metric: str = "exact") -> dict[str, list[float]]:
    """Each contender's scores, in the order of the seeds."""
    scores: dict[str, list[float]] = {}
    for result in stored["results"]:
        value = result["scores"][test][metric]
        scores.setdefault(result["contender"], []).append(math.nan if value is None else value)
    return scores
