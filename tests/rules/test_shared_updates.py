"""Kolen-Pollack under the optimizers, groups and clipping that users bring."""

import copy
import gc
import io
import pickle
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from foreign_project import QUIET, in_order
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

from lightning_interventions.errors import InterventionError
from lightning_interventions.layers.feedback import forward_parameters
from lightning_interventions.rules import convert
from lightning_interventions.rules.hooks import WhileOwned

GENERATOR = torch.Generator().manual_seed(3)
BATCHES = [(torch.randn(9, 5, generator=GENERATOR), torch.randn(9, 2, generator=GENERATOR)) for _ in range(4)]
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.05)
OPTIMIZERS = {
    "sgd": SGD,
    "fused": partial(SGD, fused=True),
    "nesterov, which changes gradients in place": partial(SGD, nesterov=True, foreach=True),
    "adamw": partial(torch.optim.AdamW, lr=0.02, weight_decay=0.3),
    "adagrad": partial(torch.optim.Adagrad, lr=0.1, weight_decay=0.05),
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 2))


def train(model, optimizers, batches=BATCHES, before_step=lambda: None):
    for inputs, targets in batches:
        for optimizer in optimizers:
            optimizer.zero_grad()
        functional.mse_loss(model(inputs), targets).backward()
        before_step()
        for optimizer in optimizers:
            optimizer.step()
    return model.state_dict()


@torch.no_grad()
def by_hand(make, clip=lambda gradients: None, batches=BATCHES):
    """Kolen-Pollack written out on plain tensors, with one optimizer for all of them."""
    state = {name: value.clone() for name, value in convert(network(), "kp", seed=0).state_dict().items()}
    optimizer = make(state.values())
    for inputs, targets in batches:
        hidden = (inputs @ state["0.weight"].T + state["0.bias"]).tanh()
        error = 2 * (hidden @ state["2.weight"].T + state["2.bias"] - targets) / targets.numel()
        below = error @ state["2.weight_feedback"] * (1 - hidden**2)
        found = {"0.weight": below.T @ inputs, "0.bias": below.sum(0), "2.weight": error.T @ hidden}
        found["2.bias"] = error.sum(0)
        clip(list(found.values()))
        for name, tensor in state.items():
            tensor.grad = found[name.removesuffix("_feedback")].clone()
        optimizer.step()
    return state


def named(model, *endings):
    return [parameter for name, parameter in model.named_parameters() if name.endswith(endings)]


ARRANGEMENTS = {
    "all together": lambda make, m: [make(m.parameters())],
    "left out": lambda make, m: [make(named(m, "weight", "bias"))],
    "in a group of their own": lambda make, m: [
        make([{"params": named(m, "feedback"), "lr": 7.0, "weight_decay": 0}, {"params": named(m, "weight", "bias")}])
    ],
    "in another optimizer": lambda make, m: [make(named(m, "feedback"), lr=7.0), make(named(m, "weight", "bias"))],
    "an optimizer for each layer": lambda make, m: [make(m[0].parameters()), make(named(m[2], "weight", "bias"))],
}


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_feedback_weight_steps_as_its_weight_does_and_resumes_exactly(kind, arrangement):
    def start():
        model = convert(network(), "kp", seed=0)
        return model, ARRANGEMENTS[arrangement](OPTIMIZERS[kind], model)

    model, optimizers = start()
    layout = [optimizer.state_dict()["param_groups"] for optimizer in optimizers]
    torch.save([train(model, optimizers, BATCHES[:2]), *(o.state_dict() for o in optimizers)], saved := io.BytesIO())
    whole = train(model, optimizers, BATCHES[2:])
    torch.testing.assert_close(whole, by_hand(OPTIMIZERS[kind]))
    assert [optimizer.state_dict()["param_groups"] for optimizer in optimizers] == layout

    model, optimizers = start()
    for owner, state in zip([model, *optimizers], torch.load(io.BytesIO(saved.getvalue())), strict=True):
        owner.load_state_dict(state)
    torch.testing.assert_close(train(model, optimizers, BATCHES[2:]), whole, rtol=0, atol=0)


def test_the_optimizer_may_be_older_than_the_conversion():
    model = network()
    optimizer = SGD(model.parameters())
    torch.testing.assert_close(train(convert(model, "kp", seed=0), [optimizer]), by_hand(SGD))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_learns_after_its_original_is_gone(duplicate):
    model = duplicate(convert(network(), "kp", seed=0))
    gc.collect()
    torch.testing.assert_close(train(model, [SGD(model.parameters())]), by_hand(SGD))


def by_norm(gradients):
    factor = 0.05 / torch.cat([gradient.flatten() for gradient in gradients]).norm()
    assert factor < 1
    for gradient in gradients:
        gradient.mul_(factor)


def by_value(gradients):
    for gradient in gradients:
        gradient.clamp_(-0.05, 0.05)


@pytest.mark.parametrize("clipped", [nn.Module.parameters, lambda model: forward_parameters(model).values()])
def test_a_users_own_clipping_sees_the_forward_gradients_alone(clipped):
    model = convert(network(), "kp", seed=0)
    state = train(model, [SGD(model.parameters())], before_step=lambda: nn.utils.clip_grad_norm_(clipped(model), 0.05))
    torch.testing.assert_close(state, by_hand(SGD, by_norm))


class Learner(pl.LightningModule):
    def __init__(self, optimizers):
        super().__init__()
        self.net, self.make = convert(network(), "kp", seed=0), optimizers

    def training_step(self, batch, batch_idx):
        return functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.make(self.net)


def fit(learner, **options):
    pl.Trainer(max_epochs=1, enable_checkpointing=False, **QUIET, **options).fit(learner, in_order(BATCHES))
    return learner.net.state_dict()


@pytest.mark.parametrize("arrangement", ["all together", "left out", "in a group of their own"])
@pytest.mark.parametrize(("algorithm", "clip"), [("norm", by_norm), ("value", by_value)])
def test_lightning_accumulates_and_clips_the_forward_gradients_alone(algorithm, clip, arrangement):
    options = {"gradient_clip_val": 0.05, "gradient_clip_algorithm": algorithm, "accumulate_grad_batches": 2}
    doubled = [[torch.cat(parts) for parts in zip(*BATCHES[i : i + 2], strict=True)] for i in (0, 2)]
    state = fit(Learner(partial(ARRANGEMENTS[arrangement], SGD)), **options)
    torch.testing.assert_close(state, by_hand(SGD, clip, doubled))


@pytest.mark.parametrize("kind", ["sgd", "fused"])
def test_a_loss_scaler_unscales_and_skips_for_feedback_weights_that_its_optimizer_lacks(kind):
    model, scaler = convert(network(), "kp", seed=0), torch.amp.GradScaler("cpu")
    optimizer = OPTIMIZERS[kind](named(model, "weight", "bias"))
    overflowing = (BATCHES[0][0], 1e37 * BATCHES[0][1])
    for inputs, targets in [*BATCHES[:2], overflowing, *BATCHES[2:]]:
        optimizer.zero_grad()
        scaler.scale(functional.mse_loss(model(inputs), targets)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**15
    torch.testing.assert_close(model.state_dict(), by_hand(SGD))


def gap(layer):
    return (layer.weight - layer.weight_feedback).detach()


def test_lbfgs_moves_both_weights_alike():
    learner = Learner(lambda net: torch.optim.LBFGS(net.parameters(), max_iter=3, line_search_fn="strong_wolfe"))
    start = copy.deepcopy(learner.net)
    fit(learner)
    assert (learner.net[2].weight - start[2].weight).norm() > 0.1
    torch.testing.assert_close(gap(learner.net[2]), gap(start[2]))


def test_an_optimizer_that_wraps_another_steps_once():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, parameters):
            self.inner = SGD(parameters)
            super().__init__(self.inner.param_groups, {})

        def step(self, closure=None):
            return self.inner.step(closure)

    learner = Learner(lambda net: Wrapper(named(net, "weight", "bias")))
    torch.testing.assert_close(fit(learner), by_hand(SGD))


@pytest.mark.parametrize("frozen_first", [True, False])
def test_a_feedback_weight_learns_exactly_while_its_weight_does(frozen_first):
    model = network()
    model[2].weight.requires_grad_(not frozen_first)
    convert(model, "kp")[2].weight.requires_grad_(False)
    optimizer, start = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.5), copy.deepcopy(model[2])
    train(model, [optimizer])
    assert torch.equal(model[2].weight_feedback, start.weight_feedback)
    model[2].weight.requires_grad_(True)
    train(model, [optimizer])
    torch.testing.assert_close(gap(model[2]), 0.95**4 * gap(start))


def test_a_head_tied_to_an_embedding_shares_its_whole_update():
    model = nn.Sequential(nn.Embedding(2, 4), nn.Linear(4, 2))
    model[1].weight = model[0].weight
    start = gap(convert(model, "kp")[1])
    train(model, [torch.optim.SGD(model.parameters(), 0.1)], [(torch.tensor([0, 1, 1]), torch.ones(3, 2))])
    torch.testing.assert_close(gap(model[1]), start)


def test_a_weight_that_torch_prunes_later_keeps_its_feedback_weight_and_a_parametrized_one_is_named():
    model = convert(network(), "kp", seed=0)
    prune.identity(model[2], "weight")
    found = train(model, [SGD(model.parameters())])["2.weight_feedback"]
    torch.testing.assert_close(found, by_hand(SGD)["2.weight_feedback"])
    parametrizations.weight_norm(model[0])
    with pytest.raises(InterventionError, match="cannot serve '0'"):
        train(model, [SGD(model.parameters())])


def test_an_update_without_an_optimizer_is_named_and_the_advice_works():
    def descend(follows_advice):
        model = convert(network(), "kp", seed=0)
        for inputs, targets in BATCHES:
            model.zero_grad()
            functional.mse_loss(model(inputs), targets).backward()
            for layer in model[::2] if follows_advice else ():
                layer.weight_feedback.grad = layer.weight.grad.clone()
            for parameter in model.parameters():
                parameter.data -= 0 if parameter.grad is None else 0.1 * parameter.grad
        return model.state_dict()

    with pytest.raises(InterventionError, match=r"without a torch\.optim optimizer"):
        descend(follows_advice=False)
    torch.testing.assert_close(descend(follows_advice=True), by_hand(partial(torch.optim.SGD, lr=0.1)))


def test_a_penalty_in_place_of_weight_decay_is_named():
    model = convert(network(), "kp")
    (model(BATCHES[0][0]).sum() + sum(p.square().sum() for p in model.parameters())).backward()
    with pytest.raises(InterventionError, match="give the optimizer a weight_decay"):
        torch.optim.SGD(model.parameters(), 0.1).step()


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}])
def test_ddp_waits_for_no_feedback_gradient(options):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = convert(network(), "kp", seed=0)
        clip = partial(nn.utils.clip_grad_norm_, list(model.parameters()), 0.05)
        train(nn.parallel.DistributedDataParallel(model, **options), [SGD(model.parameters())], before_step=clip)
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(model.state_dict(), by_hand(SGD, by_norm))


def test_a_hook_on_the_process_lasts_as_long_as_its_owners():
    events = []
    hook = WhileOwned(lambda: (events.append("on"), partial(events.append, "off"))[1])
    owners = [nn.ReLU(), nn.ReLU()]
    hook.add(owners[0])
    hook.add(owners[1])
    owners.pop()
    assert events == ["on"]
    owners.pop()
    hook.add(nn.ReLU())
    assert events == ["on", "off", "on", "off"]
