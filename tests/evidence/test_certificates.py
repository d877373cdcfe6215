import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from evidence_support import Net, class_zero, random_net, random_widths, relay
from torch import nn

from lightning_interventions import modulate
from lightning_interventions.errors import InterventionError
from lightning_interventions.evidence import accuracy, certify, couple, margins, noise_draws, norms, path_bound
from lightning_interventions.models.resnet import ResNet

ROUNDING = 1e-9


def test_the_path_bound_holds_for_every_draw():
    for seed in range(150):
        random = np.random.default_rng(seed)
        widths = random_widths(random)
        net, (sigma, xi) = random_net(random, widths), random.exponential(size=2) * random.integers(2, size=2)
        inputs, draws = 3 * random.normal(size=(100, widths[0])), noise_draws(net.module(), 100, seed)
        moved = np.linalg.norm(net.logits(inputs, draws, sigma, xi) - net.logits(inputs, draws), axis=1)
        assert (moved <= path_bound(net.module(), draws, sigma=sigma, xi=xi).numpy() + ROUNDING).all(), seed


def test_the_path_bound_is_attained_where_nothing_cancels():
    net = Net([np.array([[w]]) for w in (2.0, 3.0, 0.5, 5.0)], [np.ones(1)] * 4, damping=0.7)
    draws = [draw.abs() for draw in noise_draws(net.module(), 20)]
    moved = net.logits(np.ones((20, 1)), draws, 0.3, 0.8) - net.logits(np.ones((20, 1)), draws)
    np.testing.assert_allclose(path_bound(net.module(), draws, sigma=0.3, xi=0.8), moved[:, 0], rtol=1e-7)


def changed(random, net, widths):
    """Some of the parameters, the damping and the activation, so that each term of the bound is needed alone."""
    other, size = random_net(random, widths), random.choice([0.01, 1])
    changes = {
        "weights": [own + size * step for own, step in zip(net.weights, other.weights, strict=True)],
        "biases": [own + size * step for own, step in zip(net.biases, other.biases, strict=True)],
        "damping": other.damping,
        "activation": other.activation,
    }
    return replace(net, **{key: value for key, value in changes.items() if random.random() < 0.4})


def test_the_coupled_bound_and_its_gaps_hold_for_every_draw():
    for seed in range(200):
        random = np.random.default_rng(seed)
        widths = random_widths(random)
        first = random_net(random, widths)
        nets = first, changed(random, first, widths)
        sigma, xi = (tuple(map(float, random.choice([0, 0.5, 2], size=2, p=[0.1, 0.8, 0.1]))) for _ in range(2))
        inputs, labels = torch.tensor(random.normal(size=(80, widths[0]))), torch.tensor(random.integers(2, size=80))
        draws = noise_draws(first.module(), 80, seed)
        found = couple(*(net.module() for net in nets), inputs, labels, draws, sigma=sigma, xi=xi)

        logits = [net.logits(inputs, draws, s, x) for net, s, x in zip(nets, sigma, xi, strict=True)]
        assert (np.linalg.norm(logits[0] - logits[1], axis=1) <= found.bound.numpy() + ROUNDING).all(), seed
        np.testing.assert_allclose(found.distance, np.abs(logits[0] - logits[1]).max(1), atol=ROUNDING)
        scores = [(each.argmax(1) == labels.numpy()).mean() for each in logits]
        assert abs(scores[0] - scores[1]) <= min(map(found.accuracy_gap, (None, 0.01, 0.3, 5))) + ROUNDING
        ramps = [(margins(torch.tensor(each), labels) / 0.5).clamp(0, 1).mean() for each in logits]
        assert abs(ramps[0] - ramps[1]) <= found.ramp_gap(0.5) + ROUNDING


def test_common_noise_cancels_unless_the_damping_differs():
    net = relay([1, 0, 0], 1.0, [0, 0, 0, 0], link=0.0)
    draws = noise_draws(net.module(), 50)

    def bound(other):
        return couple(net.module(), other.module(), *class_zero(50)[0], draws, sigma=2.0).bound

    assert not bound(net).any()
    torch.testing.assert_close(bound(replace(net, damping=0.75)), 0.25 * 2.0 * draws[3][:, 0].abs())


@pytest.mark.parametrize("bound", ["published", "sharp"])
def test_no_certificate_exceeds_the_measured_accuracy(bound):
    certified = []
    for seed in range(25):
        random = np.random.default_rng(seed)
        widths = [2, *random_widths(random)]
        model = random_net(random, widths).module()
        inputs = torch.tensor(3 * random.normal(size=(2000, 2)))
        batches = [(inputs, model(inputs).argmax(1))]
        certificate = certify(model, batches, delta=0.01)
        for share in (0.2, 0.6, 0.95):
            sigma = min(certificate.reach(share, bound), 10) * 0.9
            certified.append(certificate.accuracy(sigma, sigma / 10, bound, radius=0))
            assert certified[-1] <= accuracy(model, batches, sigma=sigma, xi=sigma / 10, seed=seed) + 0.01
    assert np.median(certified) > 0.4


def test_the_sharp_certificate_is_within_a_small_factor_of_the_truth_for_one_source():
    model = Net([np.zeros((1, 2)), np.array([[1.0], [-1.0]])], [np.ones(1), np.zeros(2)]).module()
    certificate = certify(model, class_zero(), delta=0.05)
    # The margin is 2 (1 + sigma G), so 5% of the draws fail from sigma = 1 / 1.645 on.
    assert certificate.reach(1, "published") < certificate.reach(1) < 1 / 1.645 < 2.5 * certificate.reach(1)


def test_both_certificates_follow_their_formulas():
    random, a, delta, xi, sigma = np.random.default_rng(0), 0.7, 0.02, 0.3, 0.2
    net = replace(random_net(random, [2, 5, 6, 3, 4]), damping=a, activation="tanh")
    s = [np.linalg.norm(weight, 2) for weight in net.weights]
    scaled = np.array([xi * a**3 * math.prod(s), *(sigma * a ** (4 - r) * math.prod(s[r:]) for r in (1, 2, 3))])
    w = [np.linalg.norm(b) / norm + math.sqrt(2 * math.log(4 / delta)) for b, norm in zip(net.weights, s, strict=True)]
    wanted = {
        "published": 2 * math.sqrt(2 * math.log(2 * 16 / delta)) * scaled @ np.sqrt([2, 5, 6, 3]),
        "sharp": math.sqrt(2) * scaled @ w,
    }
    needs = certify(net.module(), class_zero(), delta).required_margins
    assert {bound: xi * own[0] + sigma * own[1] for bound, own in needs.items()} == pytest.approx(wanted)


@pytest.mark.parametrize("shape", [(3, 5), (300, 260), (260, 700)])
@pytest.mark.parametrize("kind", ["random", "sparse", "orthogonal", "rank one", "tiny"])
def test_the_operator_norm_is_rounded_up_and_barely(shape, kind):
    random = np.random.default_rng(0)
    matrix = random.normal(size=shape)
    if kind == "orthogonal":
        matrix = np.matmul(*np.linalg.svd(matrix, full_matrices=False)[::2])
    matrix = {
        "sparse": matrix * (random.random(shape) < 0.05),
        "rank one": np.outer(matrix[:, 0], matrix[0]),
        "tiny": 1e-30 * matrix,
    }.get(kind, matrix)
    wanted = np.linalg.norm(matrix, 2)
    assert wanted <= norms.operator_norm(torch.tensor(matrix)) <= wanted * (1 + 1e-6)


def test_an_estimate_below_the_operator_norm_is_not_believed(monkeypatch):
    matrix = np.random.default_rng(0).normal(size=(260, 260))
    wanted = np.linalg.norm(matrix, 2)
    monkeypatch.setattr(norms, "eigsh", lambda *_, **__: [0.9999 * wanted**2])
    assert wanted <= norms.operator_norm(torch.tensor(matrix)) <= wanted * (1 + 1e-6)


def test_a_certificate_on_a_sample_gives_up_delta_and_the_radius():
    certificate = certify(relay([1, 0, 0], 1.0, [0, 0, 0, 0]).module(), class_zero(500), delta=0.02)
    assert certificate.share(0.01) == 1
    assert certificate.accuracy(0.01) == pytest.approx(1 - 0.02 - math.sqrt(math.log(40) / 1000))
    assert certificate.accuracy(1.0) == 0


class Custom(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.first, self.act, self.drop, self.second = nn.Linear(2, 2), nn.ReLU(True), nn.Dropout(), nn.Linear(2, 2)
        self.compute = compute

    def forward(self, x):
        return self.compute(self, x)


def test_a_custom_forward_that_is_a_plain_chain_is_covered():
    model = Custom(lambda m, x: m.second(m.drop(m.act(m.first(x.view(x.size(0), -1))))))
    inputs, labels = torch.randn(9, 1, 2), torch.zeros(9, dtype=torch.int64)
    found = certify(model, [(inputs, labels)]).margins
    assert model.training
    torch.testing.assert_close(found.float(), margins(model.eval()(inputs), labels).sort(descending=True).values)


def hooked():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))
    model[0].register_forward_hook(lambda module, inputs, output: 10 * output)
    return model


def patched_and_modulated():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))
    model[1].forward = torch.square
    modulate(model, 0.5)
    return model


def modulated(*arguments, **options):
    modulate(model := nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)), *arguments, **options)
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: ResNet(8), "does not cover"),
        (lambda: nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2)), "1 is a BatchNorm1d"),
        (lambda: nn.Sequential(nn.Linear(2, 2), nn.GELU(), nn.Linear(2, 2)), "slope"),
        (lambda: nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU(2.0), nn.Linear(2, 2)), "slope"),
        (lambda: nn.Sequential(nn.Linear(2, 2), nn.Tanh()), "does not end in a linear layer"),
        (lambda: Custom(lambda m, x: m.second(m.act(m.first(x)) + x)), "calls add"),
        (lambda: Custom(lambda m, x: m.second(torch.relu(m.first(x)))), "calls relu"),
        (lambda: Custom(lambda m, x: m.second([h := m.act(m.first(x)), h.mul_(9)][0])), "branches"),
        (lambda: Custom(lambda m, x: m.first(x) if x.sum() > 0 else x), "cannot be traced"),
        (hooked, "a hook"),
        (patched_and_modulated, "a hook"),
        (lambda: modulated(1.0, "silu"), "slope"),
        (lambda: modulated(3.0, sites="0"), "0 is modulated"),
    ],
)
def test_an_architecture_that_the_proof_does_not_cover_is_refused(build, reason):
    with pytest.raises(InterventionError, match=reason):
        certify(build(), class_zero())


def test_a_hook_on_every_module_leaves_no_certificate():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))
    with (
        nn.modules.module.register_module_forward_hook(lambda *_: None),
        pytest.raises(InterventionError, match="hook"),
    ):
        certify(model, class_zero())


@pytest.mark.parametrize(
    ("batches", "reason"),
    [
        ([], "no batch"),
        (class_zero(0), "no batch"),
        (class_zero()[0], r"pass \[\(inputs, labels\)\]"),
        ([(torch.zeros(3, 2).double(), torch.zeros(3, 4))], "class indices"),
        ([(torch.zeros(3, 2).double(), torch.tensor([0, 1, 4]))], "4 classes"),
    ],
)
@pytest.mark.parametrize("function", [certify, accuracy])
def test_batches_of_the_wrong_form_are_refused(function, batches, reason):
    with pytest.raises(InterventionError, match=reason):
        function(relay([1, 0, 0], 1.0, [0, 0, 0, 0]).module(), batches)
