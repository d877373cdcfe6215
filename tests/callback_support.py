"""Small models and Trainers for the callbacks' tests."""

import copy

import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_interventions import masks

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


needs_lightning_2_6 = pytest.mark.skipif(pl.__version__.startswith("2.5."), reason="needs Lightning 2.6")


def moving_average():
    if pl.__version__.startswith("2.5."):
        pytest.skip("needs Lightning 2.6")
    return pl.callbacks.EMAWeightAveraging(decay=0.9)


def mlp(seed=0):
    """Layers of 128, 192 and 48 weights."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 12), nn.ReLU(), nn.Linear(12, 4))


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.01, weight_decay=0.01)


class Steps:
    """A classifier's steps, for either namespace's LightningModule."""

    def __init__(self, net=None, optimizer=sgd):
        super().__init__()
        self.net = mlp() if net is None else net
        self.make_optimizer = optimizer

    def forward(self, inputs):
        return self.net(inputs)

    def loss(self, batch):
        return functional.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


class Task(Steps, pl.LightningModule):
    pass


class Manual(Task):
    """Manual optimisation that accumulates over `window` batches and clips by itself."""

    def __init__(self, window=1, clip=None):
        super().__init__()
        self.automatic_optimization = False
        self.window, self.clip = window, clip

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch) / self.window)
        if (batch_idx + 1) % self.window == 0:
            if self.clip:
                nn.utils.clip_grad_norm_(self.parameters(), self.clip)
            self.optimizers().step()
            self.optimizers().zero_grad()


def loader(batches=6, shape=(8,), size=16):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(batches * size, *shape, generator=generator)
    labels = torch.randint(4, (batches * size,), generator=generator)
    return DataLoader(TensorDataset(inputs, labels), batch_size=size)


class Unsized(IterableDataset):
    def __iter__(self):
        return iter(loader())


def unsized_loader():
    return DataLoader(Unsized(), batch_size=None)


class Resumable:
    """The batches of `loader()`, with a position that Lightning checkpoints."""

    def __init__(self):
        self.batches, self.position = list(loader()), 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        while self.position < len(self):
            self.position += 1
            yield self.batches[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def fit(model, callbacks, data=None, ckpt_path=None, namespace=pl, **options):
    """Train for two epochs of six batches, unless `options` say otherwise."""
    length = {} if "max_steps" in options else {"max_epochs": 2}
    trainer = namespace.Trainer(callbacks=list(callbacks), **{**QUIET, **length, **options})
    trainer.fit(model, loader() if data is None else data, ckpt_path=ckpt_path)
    return trainer


def watch(**hooks):
    """A callback from functions of the Trainer and the model."""
    methods = {
        name: lambda self, trainer, model, *args, hook=hook, **kwargs: hook(trainer, model)
        for name, hook in hooks.items()
    }
    return type("Watch", (pl.Callback, lightning.pytorch.Callback), methods)()


class Trace(pl.Callback):
    """Listed last, records the masks and weights that each step starts from, by step."""

    def __init__(self):
        self.masks, self.weights = {}, {}

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        self.masks[trainer.global_step] = masks(model)
        self.weights[trainer.global_step] = copy.deepcopy(model.state_dict())


def inactive(model):
    return {name: int((~mask).sum()) for name, mask in masks(model).items()}


def steps(callback):
    return [event["step"] for event in callback.history]


def assert_zero_outside_masks(model):
    present = masks(model)
    assert not all(mask.all() for mask in present.values())
    for name, mask in present.items():
        assert not model.get_parameter(name)[~mask].any(), name


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def assert_same_model(first, second):
    assert_equal(masks(first), masks(second))
    assert_equal(first.state_dict(), second.state_dict())


def batch_gradients(model, batches):
    """Each batch's gradients, by autograd on a copy of the model."""
    twin = copy.deepcopy(model)
    names, parameters = zip(*twin.named_parameters(), strict=True)
    return [dict(zip(names, torch.autograd.grad(twin.loss(b), parameters), strict=True)) for b in batches]


def best(scores, eligible, count):
    """The reference top-k: a stable sort of the flat scores."""
    order = scores.flatten().double().masked_fill(~eligible.flatten(), -torch.inf).argsort(descending=True, stable=True)
    chosen = torch.zeros(scores.numel(), dtype=torch.bool)
    chosen[order[:count]] = True
    return chosen.reshape(scores.shape)
