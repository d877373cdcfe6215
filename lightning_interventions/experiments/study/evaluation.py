"""What is measured of a finished candidate: stress, the certificates, the challenge and the removal."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_interventions.activations.modulation import modulations, remove_modulation
from lightning_interventions.errors import InterventionError
from lightning_interventions.evidence.certificates import Bound, certify
from lightning_interventions.evidence.measuring import accuracy
from lightning_interventions.layers.names import as_patterns
from lightning_interventions.reproducibility.streams import seeded
from lightning_interventions.sparsity.masks import MaskedParameter
from lightning_interventions.sparsity.scores import magnitude
from lightning_interventions.sparsity.summary import sparsity
from lightning_interventions.sparsity.targets import targets
from lightning_interventions.sparsity.updates import Keep, by_fraction, survivors

from .config import NoiseLevel, StudyConfig
from .tasks import Task

BOUNDS: tuple[Bound, ...] = ("published", "sharp")
CURVE_FRACTIONS = [step / 20 for step in range(1, 21)]


def evaluate(load: Callable[[], nn.Module], task: Task, seed: int, config: StudyConfig) -> dict[str, Any]:
    """`load` gives a new copy of the candidate for each stage. All candidates and stages meet the same draws."""

    def measured(model: nn.Module, sigma: float = 0.0, xi: float = 0.0) -> float:
        with seeded(seed, "evaluation"):
            return accuracy(model, task.held_out(seed), sigma=sigma, xi=xi, seed=seed, sites=config.sites)

    def stage(model: nn.Module, **levels: NoiseLevel) -> dict[str, float]:
        return {"standard": measured(model)} | {name: measured(model, at.sigma, at.xi) for name, at in levels.items()}

    model, combined, extreme = load(), config.stress.combined, config.stress.extreme
    acute, centres = stage(model, combined=combined, extreme=extreme), task.centres()
    found: dict[str, Any] = {
        "acute": {"clean": acute["standard"] if centres is None else accuracy(model, centres)} | acute,
        "profile": [{"sigma": sigma, "accuracy": measured(model, sigma)} for sigma in config.stress.profile],
        "sparsity": {"acute": sparsity(model)},
        "removed": None,
    }
    with seeded(seed, "evaluation"):
        found["certificate"] = _certificate(model, task.held_out(seed), config, measured)

    try:
        prune(model, by_fraction(config.challenge), config)
    except InterventionError as error:
        raise InterventionError(f"challenge={config.challenge} removes too much. {error}") from error
    found["challenged"] = stage(model, combined=combined)
    found["challenge_drop"] = {name: acute[name] - after for name, after in found["challenged"].items()}
    found["sparsity"]["challenged"] = sparsity(model)
    if modulations(model):
        remove_modulation(model := load())
        found["removed"] = stage(model, combined=combined, extreme=extreme)
    return found


def pruned_parameters(
    model: nn.Module, config: StudyConfig, optimizers: Iterable[Optimizer] = ()
) -> list[MaskedParameter]:
    include, exclude = as_patterns("include", config.include), as_patterns("exclude", config.exclude)
    return targets(model, include, exclude, optimizers=optimizers)


def prune(model: nn.Module, keep: Keep, config: StudyConfig) -> None:
    """`Pruning`'s operation, on a model that is not being trained."""
    weights = pruned_parameters(model, config)
    layers = [magnitude(weight) for weight in weights]
    for weight, mask in zip(weights, survivors(layers, keep, config.allocation), strict=True):
        weight.set_mask(mask)
        weight.enforce()


def _certificate(model: nn.Module, batches: Any, config: StudyConfig, measured: Callable[..., float]) -> dict[str, Any]:
    """Fractions of the sample. The radius depends on the other candidates, so it is not subtracted here."""
    if config.sites is not None:
        return {"refused": "The proof covers noise after the activations, and this study names its own sites."}
    try:
        certificate = certify(model, batches, config.certificate.delta)
    except InterventionError as error:
        return {"refused": str(error)}
    return {
        "refused": None,
        "reach": {bound: certificate.reach(0.5, bound) for bound in BOUNDS},
        "curve": {"share": CURVE_FRACTIONS, "sharp_reach": [certificate.reach(part) for part in CURVE_FRACTIONS]},
        "at": [
            {"sigma": sigma, "measured": measured(model, sigma)}
            | {bound: certificate.share(sigma, bound=bound) for bound in BOUNDS}
            for sigma in config.certificate.sigmas
        ],
    }
