"""The callbacks under a replay that runs no Python. A trace stands in for the CUDA graph."""

import pytest
import torch
from callback_support import Task, assert_equal, fit, loader, watch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.data import DataLoader

from lightning_interventions import masks
from lightning_interventions.activations import noise
from lightning_interventions.callbacks import Modulation, NoiseSchedule, Pruning, Regrowth
from lightning_interventions.execution.graph import WARM_UP_STEPS, GraphedLoss


def capture(step):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(noise, "_replayable", lambda tensor: True)
        patch.setattr(noise, "_capturing", lambda: False)
        for _ in range(WARM_UP_STEPS):
            outputs = step()
        patch.setattr(noise, "_capturing", lambda: True)
        traced = make_fx(step)()
    return torch.no_grad()(lambda: torch._foreach_copy_(outputs, traced())), outputs


class Graphed(Task):
    def __init__(self):
        super().__init__()
        self.graphed = GraphedLoss(self.net, capture)

    def loss(self, batch):
        return self.graphed(*batch)[0]


def own_loss(model, batch):
    return model.loss(batch)


def uneven(size):
    return DataLoader(loader().dataset, batch_size=size)


RECIPES = {
    "noise": lambda: [NoiseSchedule(0.5, 0.0, interval="step")],
    "late noise": lambda: [NoiseSchedule(0.5, at=3)],
    "modulation": lambda: [NoiseSchedule(0.5), Modulation(0.7, "tanh", at=2, until=7)],
    "rigl": lambda: [NoiseSchedule(0.5), Pruning(0.5, at=1, rewind=0), Regrowth.rigl(at=1, every=2)],
    "scoring on a captured shape": lambda: [
        NoiseSchedule(2.0),
        Pruning(0.5),
        Regrowth(0.5, at=2, batches=uneven(20), loss=own_loss),
    ],
    "scoring on new shapes": lambda: [
        NoiseSchedule(2.0),
        Pruning(0.5),
        Regrowth(0.5, at=2, batches=uneven(40), loss=own_loss),
    ],
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_graph_captured_before_the_first_batch_trains_as_eager_code_does(recipe):
    def run(model):
        warm_up = watch(on_train_start=lambda trainer, model: model.loss(next(iter(uneven(20)))))
        fit(model, [*RECIPES[recipe](), warm_up], uneven(20))
        return model

    eager, graphed = run(Task()), run(Graphed())
    assert_equal(masks(graphed), masks(eager))
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict())
