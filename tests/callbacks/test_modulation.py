import copy
import pickle

import pytest
import pytorch_lightning as pl
import torch
from callback_support import QUIET, Task, assert_equal, fit, loader, mlp, watch
from torch import nn

from lightning_interventions import fold_modulation, modulate, modulations, remove_modulation, restore
from lightning_interventions.activations.hook_points import ACTIVATIONS
from lightning_interventions.callbacks import Modulation
from lightning_interventions.errors import InterventionError

INPUTS = torch.linspace(-3, 3, 40).reshape(5, 8)


def written_out(net, damping, activation, inputs=INPUTS):
    return net[4](damping * activation(net[2](damping * activation(net[0](inputs)))))


def test_training_equals_a_model_written_that_way():
    class Written(Task):
        def forward(self, inputs):
            return written_out(self.net, *((0.7, torch.tanh) if 3 <= self.global_step < 9 else (1, torch.relu)), inputs)

    model, reference = Task(), Written()
    model.net[1].inplace = True
    fit(model, [Modulation(0.7, "tanh", at=3, until=9)])
    fit(reference, [])
    assert_equal(model.state_dict(), reference.state_dict())
    assert model.net[1].inplace
    assert not model.net[1]._forward_hooks


def test_overlapping_dampings_multiply_and_the_later_activation_holds():
    seen = []
    record = watch(on_train_batch_start=lambda trainer, model: seen.append(modulations(model)))
    fit(
        Task(),
        [Modulation(0.5, "gelu", at=1, until=2, sites="net.3"), Modulation(0.8, "tanh"), record],
        max_steps=3,
    )
    assert [now["net.3"] for now in seen] == [(0.8, "tanh"), (0.4, "gelu"), (0.8, "tanh")]
    assert {now["net.1"] for now in seen} == {(0.8, "tanh")}


def test_it_outlasts_the_fit_and_copies_until_it_is_removed():
    model = Task()
    fit(model, [Modulation(0.7, "tanh")])
    plain = mlp()
    plain.load_state_dict(dict(model.net.named_parameters()))
    exported = torch.export.export(model.net, (INPUTS,)).module()
    for net in (model.net, copy.deepcopy(model.net), pickle.loads(pickle.dumps(model.net)), exported):
        assert_equal(net(INPUTS), written_out(plain, 0.7, torch.tanh))
    remove_modulation(model)
    assert_equal(model(INPUTS), plain(INPUTS))
    assert list(model.net.state_dict()) == list(plain.state_dict())


def test_an_evaluation_alone_is_modulated_once():
    model, ((inputs, _),) = Task(), loader(1)
    for _ in range(2):
        trainer = pl.Trainer(callbacks=[Modulation(0.5, "tanh"), Modulation(0.5)], **QUIET)
        assert_equal(trainer.predict(model, loader(1)), [written_out(mlp(), 0.25, torch.tanh, inputs)])


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_modulated_checkpoint_does_not_load_as_the_plain_function(weights_only, tmp_path):
    fit(Task(), [Modulation(0.7)]).save_checkpoint(tmp_path / "last.ckpt", weights_only=weights_only)
    with pytest.raises(RuntimeError, match="load_with_lightning_interventions_restore"):
        Task.load_from_checkpoint(tmp_path / "last.ckpt")
    with pytest.raises(RuntimeError, match="load_with_lightning_interventions_restore"):
        pl.Trainer(**QUIET).predict(Task(), loader(), ckpt_path=tmp_path / "last.ckpt")


def test_a_bare_state_dict_carries_the_modulation():
    net, other = mlp(), mlp(1)
    modulate(net, 0.7, "tanh")
    with pytest.raises(RuntimeError, match=r"Unexpected key.*modulated"):
        mlp().load_state_dict(net.state_dict())
    with pytest.raises(RuntimeError, match=r"Missing key.*modulated"):
        net.load_state_dict(mlp().state_dict())
    modulate(other, 0.1)
    other.load_state_dict(net.state_dict())
    for loaded in (other, restore(mlp(2), net.state_dict())):
        assert_equal(loaded(INPUTS), net(INPUTS))


def test_a_failed_restore_keeps_the_modulation():
    net = mlp()
    modulate(net, 0.7)
    with pytest.raises(RuntimeError, match="Missing key"):
        restore(net, {})
    assert modulations(net) == {"1": (0.7, None), "3": (0.7, None)}


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_a_sequential_folds_into_its_own_weights(activation):
    net = mlp().insert(2, nn.Dropout()).eval()
    modulate(net, 0.7, activation)
    expected, folded = net(INPUTS), fold_modulation(net)
    torch.testing.assert_close(folded(INPUTS), expected)
    assert [type(module).__module__.startswith("torch.nn") for module in folded.modules()] == [True] * 7
    assert not any("modulated" in key for key in folded.state_dict())
    assert_equal(net(INPUTS), expected)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.act, self.second = nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)

    def forward(self, inputs):
        hidden = self.act(self.first(inputs))
        return hidden + self.second(hidden)


def tied():
    layer, relu = nn.Linear(8, 8), nn.ReLU()
    return nn.Sequential(layer, relu, layer, relu)


@pytest.mark.parametrize(
    ("make", "sites"), [(Residual, None), (Residual, "first"), (tied, "1"), (tied, "0"), (mlp, "*")]
)
def test_any_model_folds_into_one_that_needs_only_torch(make, sites):
    net = make()
    plain = net(INPUTS)
    modulate(net, 0.7, sites=sites)
    assert not torch.allclose(net(INPUTS), plain)
    pickled = pickle.dumps(fold_modulation(net))
    assert b"lightning_interventions" not in pickled
    folded = pickle.loads(pickled)
    torch.testing.assert_close(torch.export.export(folded, (INPUTS,)).module()(INPUTS), net(INPUTS))
    assert folded.bfloat16()(INPUTS.bfloat16()).dtype == torch.bfloat16


def test_damping_that_no_module_can_hold_is_refused():
    net = nn.Sequential(nn.LSTM(8, 8))
    modulate(net, 0.5, sites="0")
    with pytest.raises(InterventionError, match="cannot be folded"):
        fold_modulation(net)
