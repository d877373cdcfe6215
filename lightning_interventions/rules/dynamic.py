"""Dynamic innovation: Kolen-Pollack, where each population must first remove self-made traffic."""

from functools import partial

import torch
from torch import Tensor, nn
from typing_extensions import override

from lightning_interventions.errors import InterventionError
from lightning_interventions.reproducibility.streams import stream

from . import innovation
from .base import Compiler
from .kp import KolenPollack
from .layers import Parts
from .populations import Population, PopulationRule

TRAFFIC_SEED_OFFSET = 5000
GAIN_SPREAD = 0.25


class DynamicInnovation(PopulationRule, KolenPollack):
    """Replaces the instruction `s` at each population by `r = a - P(h) - F(h)`, where `a = s + t`.

    The first backward pass sets the traffic's gain and fits the predictor. Neither changes afterwards.

    Args:
        traffic_ratio: RMS(t) / RMS(s) on that first batch.
        predictor_examples: how many of its examples the predictor is fitted on.
    """

    elementwise_cost = 10.0
    stored = ("traffic_gain", "predictor_slope", "predictor_intercept", "example_counts")

    def __init__(self, traffic_ratio: float = 4.0, predictor_examples: int = 64) -> None:
        if not 0 < traffic_ratio < float("inf"):
            raise InterventionError(f"traffic_ratio must be a positive number, not {traffic_ratio}.")
        if type(predictor_examples) is not int or predictor_examples < 1:
            raise InterventionError(
                f"predictor_examples must be a whole number of at least 1, not {predictor_examples}."
            )
        self.traffic_ratio = traffic_ratio
        self.predictor_examples = predictor_examples
        self.findings: list[tuple[Tensor, Tensor]] | None = None
        """While this is a list, backward passes append each population's `innovation.inspect` to it."""
        self.compile(None)

    @staticmethod
    def expect(neutral: Tensor, activity: Tensor, alpha: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        """The fixed prediction P, and the projection F of what it leaves in this batch."""
        prediction = alpha * activity + beta
        slope, intercept = innovation.fit_line(activity, neutral - prediction)
        return prediction, slope * activity + intercept

    @override
    def attach(self, model: nn.Module, parts: Parts, seed: int) -> None:
        if not parts.populations:
            raise InterventionError(
                "Dynamic innovation acts at activation modules, such as nn.ReLU(), and the model has none."
            )
        super().attach(model, parts, seed)

    @override
    def compile(self, compiler: Compiler | None) -> None:
        self._teaching = compiler(innovation.teaching) if compiler else innovation.teaching_in_blocks
        self._inspect = compiler(innovation.inspect) if compiler else innovation.inspect

    @override
    def on_population(self, population: Population, activity: Tensor) -> Tensor:
        activity.register_hook(partial(self._teach, population, activity.detach()))
        return activity

    @override
    def counters(self) -> dict[str, int]:
        counts = [p.get("example_counts").tolist() for p in self.populations()]
        cells = [p.get("traffic_gain").numel() for p in self.populations()]
        gain_examples, fitted, observed = zip(*counts, strict=True) if counts else ((), (), ())
        return {
            "gain_examples": max(gain_examples, default=0),
            "predictor_examples": max(fitted, default=0),
            "neutral_observations": max(observed, default=0),
            "projection_operations": innovation.OPERATIONS_A_CELL
            * sum(seen * size for seen, size in zip(observed, cells, strict=True)),
        }

    def _teach(self, population: Population, activity: Tensor, instruction: Tensor) -> Tensor:
        if population.get("traffic_gain") is None:
            self._calibrate(population, activity, instruction)
        else:
            # Counted on the device, so that a replayed CUDA graph counts too.
            population.get("example_counts")[2] += len(activity)
        gain, alpha, beta = (population.get(what) for what in self.stored[:3])
        population.require_shape(gain.shape[1:], activity.shape[1:])
        signals = (instruction, activity, gain, alpha, beta, self.expect)
        taught = self._teaching(*signals)
        if self.findings is not None:
            self.findings.append(self._inspect(taught, *signals))
        return taught

    def _calibrate(self, population: Population, activity: Tensor, instruction: Tensor) -> None:
        generator = stream(TRAFFIC_SEED_OFFSET + self.seed, "traffic", population.name)
        draws = torch.randn(1, *activity.shape[1:], generator=generator, dtype=torch.float64)
        spread = (GAIN_SPREAD * draws).exp().to(activity.device)
        scale = innovation.rms_ratio(instruction.double(), innovation.traffic(activity, spread))
        gain = self.traffic_ratio * scale.nan_to_num(posinf=0.0) * spread
        examples = activity[: self.predictor_examples].double()
        alpha, beta = innovation.fit_line(examples, innovation.traffic(examples, gain))
        counts = torch.tensor([len(activity), len(examples), 0], device=activity.device)
        for what, value in zip(self.stored, (gain, alpha, beta, counts), strict=True):
            population.store(what, value)
