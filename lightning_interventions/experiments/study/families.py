"""The keys of each family of candidates. Any key may be a list, which gives a candidate for each combination."""

from typing import Literal

from lightning_interventions.experiments.common.config import Count, Fraction, NotNegative, Positive, Section, Several

Activation = Literal["tanh", "relu"] | None


class RegrowthConfig(Section):
    fraction: Fraction | Several[Fraction]
    epochs: Count | Several[Count]
    lr: Positive | Several[Positive]
    std: NotNegative | Several[NotNegative]
    scoring_batches: Count | Several[Count]


class NoiseConfig(Section):
    start: NotNegative | Several[NotNegative]
    end: NotNegative | Several[NotNegative]
    epochs: Count | Several[Count]
    lr: Positive | Several[Positive]


class ModulationConfig(Section):
    damping: Fraction | Several[Fraction]
    activation: Activation | Several[Activation]
    epochs: Count | Several[Count]
    lr: Positive | Several[Positive]


class SignedRegrowthConfig(Section):
    fraction: Fraction | Several[Fraction] | None
    epochs: Count | Several[Count]
    lr: Positive | Several[Positive]
    step_size: NotNegative | Several[NotNegative]
    scoring_batches: Count | Several[Count]
