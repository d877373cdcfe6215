import random

import numpy as np
import pytest
import torch
from torch import nn

from lightning_interventions.rules import (
    DynamicInnovation,
    FeedbackRule,
    alignment,
    audit_invariants,
    convert,
    count_macs,
    feedback_cosine,
)

GENERATOR = torch.Generator().manual_seed(5)
TOKENS, LABELS = torch.randint(9, (12, 2), generator=GENERATOR), torch.randint(3, (12,), generator=GENERATOR)
DIAGNOSTICS = {
    "alignment": lambda model: alignment(model, [(TOKENS, LABELS)], layers=2),
    "feedback_cosine": feedback_cosine,
    "audit_invariants": lambda model: audit_invariants(model, TOKENS, LABELS),
    "count_macs": lambda model: count_macs(model, TOKENS),
}


class Restless(DynamicInnovation):
    """Changes a weight, counts, and draws from every kind of generator, whenever it is asked for a matrix."""

    def __init__(self):
        super().__init__()
        self.calls, self.log = 0, {"draws": []}
        self.own = [torch.Generator().manual_seed(0), np.random.default_rng(0)]

    def feedback(self, layer):
        self.calls += 1
        own = float(torch.rand((), generator=self.own[0])), self.own[1].random()
        self.log["draws"].append((*own, float(torch.rand(())), np.random.rand(), random.random()))
        layer.weight_feedback.data += 0.01 * sum(self.log["draws"][-1])
        return super().feedback(layer)


def network():
    torch.manual_seed(0)
    # An embedding with `max_norm` changes its own weight in the forward pass.
    stem = [nn.Embedding(9, 3, max_norm=0.5), nn.Flatten(), nn.Linear(6, 8), nn.BatchNorm1d(8)]
    return nn.Sequential(
        *stem, nn.Tanh(), nn.Dropout(0.5), nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0.5), nn.Linear(8, 3)
    )


@pytest.mark.parametrize("name", DIAGNOSTICS)
def test_a_diagnostic_at_any_moment_leaves_no_trace(name):
    def run(diagnose):
        rule = Restless()
        model = convert(network(), rule, seed=0)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        np.random.seed(0)
        random.seed(0)
        before = {key: value.clone() for key, value in model.state_dict().items()}
        diagnose(model)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        for _ in range(2):
            loss = nn.functional.cross_entropy(model(TOKENS), LABELS)
            diagnose(model)
            loss.backward()
            diagnose(model)
            optimizer.step()
        return model.state_dict(), rule.log["draws"], rule.calls, rule.counters()

    torch.testing.assert_close(run(DIAGNOSTICS[name]), run(lambda model: None), rtol=0, atol=0)


def test_a_rules_draws_do_not_give_the_two_gradients_different_dropout():
    class ExactButDraws(FeedbackRule):
        def feedback(self, layer):
            return layer.weight.detach() + 0 * torch.randn_like(layer.weight)

    assert DIAGNOSTICS["alignment"](convert(network(), ExactButDraws())) == pytest.approx(1)


@pytest.mark.parametrize("rule", ["dfa", "kp", "dynamic"])
def test_alignment_measures_frozen_layers_and_leaves_them_frozen(rule):
    expected = DIAGNOSTICS["alignment"](convert(network(), rule, seed=0))
    model = convert(network(), rule, seed=0).requires_grad_(False).eval()
    assert DIAGNOSTICS["alignment"](model) == pytest.approx(expected)
    assert not model.training
    assert not any(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize(("rule", "executed", "protocol"), [("bp", 248, 248), ("kp", 248, 336), ("dfa", 248, 248)])
def test_macs_leave_out_what_a_frozen_layer_spares(rule, executed, protocol):
    """The layers take 48, 64 and 24. DFA's one matrix, of 24, stands in for the head's input gradient."""
    model = convert(network(), rule)
    model[:4].requires_grad_(False)
    macs = count_macs(model, TOKENS)
    assert (macs.forward, macs.executed, macs.protocol) == (136, executed, protocol)
