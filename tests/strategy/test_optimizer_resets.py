import copy
import inspect

import pytest
import pytorch_lightning as pl
import torch
from foreign_project import QUIET, in_order
from torch import nn

from lightning_interventions import InterventionStrategy, declare_phase
from lightning_interventions.errors import InterventionError

CLASSES = [
    kind
    for kind in vars(torch.optim).values()
    if inspect.isclass(kind) and issubclass(kind, torch.optim.Optimizer) and kind is not torch.optim.Optimizer
]
CASES = [(kind, {}) for kind in CLASSES]
CASES += [(kind, {"fused": True}) for kind in CLASSES if "fused" in inspect.signature(kind).parameters]
OPTIONS = {
    "SGD": {"momentum": 0.9, "dampening": 0.5},
    "Adagrad": {"initial_accumulator_value": 0.3},
    "LBFGS": {"max_iter": 2},
}
BATCHES = [torch.randint(5, (6,), generator=torch.Generator().manual_seed(seed)) for seed in range(4)]


def make_optimizer(kind, options, net):
    return kind(net.parameters(), lr=0.05, **OPTIONS.get(kind.__name__, {}), **options)


def loss_of(net, batch):
    return (net(batch).tanh() - 0.3).square().sum()


class Model(pl.LightningModule):
    """Declares a phase before its fourth batch. With several networks, each has an optimizer."""

    def __init__(self, kind, options, networks=1):
        super().__init__()
        torch.manual_seed(0)
        sparse = kind is torch.optim.SparseAdam
        self.nets = nn.ModuleList(nn.Embedding(5, 3, sparse=sparse) for _ in range(networks))
        self.kind, self.options = kind, options
        self.automatic_optimization = networks == 1

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 3:
            self.at_boundary = copy.deepcopy(self.nets)
            declare_phase(self.trainer, "fine-tune")

    def training_step(self, batch, batch_idx):
        if self.automatic_optimization:
            return loss_of(self.nets[0], batch)
        for net, optimizer in zip(self.nets, self.optimizers(), strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss_of(net, batch))
            optimizer.step()

    def configure_optimizers(self):
        return [make_optimizer(self.kind, self.options, net) for net in self.nets]


def fit(model, **strategy):
    trainer = pl.Trainer(strategy=InterventionStrategy(**strategy), max_epochs=1, enable_checkpointing=False, **QUIET)
    trainer.fit(model, in_order(BATCHES))
    return trainer


def after_a_fresh_update(model):
    for net in model.at_boundary:
        optimizer = make_optimizer(model.kind, model.options, net)

        def closure(net=net, optimizer=optimizer):
            optimizer.zero_grad()
            (loss := loss_of(net, BATCHES[3])).backward()
            return loss

        optimizer.step(closure)
    return model.at_boundary.state_dict()


@pytest.mark.parametrize(("kind", "options"), CASES, ids=lambda value: getattr(value, "__name__", str(value)))
def test_the_update_after_a_reset_is_a_fresh_optimizers(kind, options):
    reset, kept = Model(kind, options), Model(kind, options)
    assert fit(reset).strategy.resets == [{"step": 3, "reason": "fine-tune"}]
    assert fit(kept, reset="never").strategy.resets == []
    torch.testing.assert_close(reset.nets.state_dict(), after_a_fresh_update(reset), rtol=0, atol=0)
    assert not torch.equal(kept.nets[0].weight, reset.nets[0].weight)


def test_several_optimizers_are_all_reset():
    model = Model(torch.optim.NAdam, {}, networks=2)
    fit(model)
    torch.testing.assert_close(model.nets.state_dict(), after_a_fresh_update(model), rtol=0, atol=0)


def test_the_schedule_is_left_alone():
    class Scheduled(Model):
        def configure_optimizers(self):
            (optimizer,) = super().configure_optimizers()
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), "interval": "step"}]

    assert fit(Scheduled(torch.optim.Adam, {})).optimizers[0].param_groups[0]["lr"] == 0.05 / 16


@pytest.mark.parametrize(("argument", "named"), [({"reset": "always"}, "'phase', 'never'"), ({"foldr": "x"}, "foldr")])
def test_a_bad_argument_is_named(argument, named):
    with pytest.raises(InterventionError, match=named):
        fit(Model(torch.optim.Adam, {}), **argument)
