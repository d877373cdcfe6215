import pytest
import torch
from callback_support import (
    Task,
    Trace,
    assert_same_model,
    assert_zero_outside_masks,
    fit,
    inactive,
    loader,
    mlp,
    moving_average,
    needs_lightning_2_6,
    watch,
)

from lightning_interventions import InterventionStrategy, masks
from lightning_interventions.callbacks import Modulation, NoiseSchedule, Pruning, Regrowth
from lightning_interventions.layers.feedback import feedback_weight, forward_parameters
from lightning_interventions.rules import convert


def everything():
    return [
        Pruning(0.75, at=1, rewind=0),
        Regrowth.rigl(at=1, every=2),
        Regrowth(0.25, at=6, window=3),
        NoiseSchedule(0.2, 0.0, interval="step"),
        Modulation(0.8, "tanh", at=4),
    ]


@pytest.mark.parametrize("rule", ["bp", "dfa", "kp", "dynamic", "fa", "sign"])
def test_all_four_work_under_each_rule_and_masks_cover_the_twins(rule):
    def check(trainer, model):
        for name, mask in masks(model).items():
            feedback = feedback_weight(model.get_submodule(name.removesuffix(".weight")))
            assert feedback is None or not feedback[~mask].any()

    model = Task(convert(mlp(), rule))
    fit(model, [*everything(), watch(on_train_batch_end=check)], loader(size=64))
    assert inactive(model) == {"net.0.weight": 72, "net.2.weight": 108, "net.4.weight": 27}
    assert_zero_outside_masks(model)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert (feedback_weight(model.net[2]) is not None) == (rule in ("kp", "dynamic", "fa"))


def test_an_averaged_twin_is_masked_too():
    model = Task(convert(mlp(), "kp"))
    averaging = moving_average()
    fit(model, [averaging, Pruning(0.75, at=8)])
    assert not feedback_weight(averaging._average_model.module.net[2])[~masks(model)["net.2.weight"]].any()


def test_a_frozen_twin_is_reborn_at_its_own_scale():
    model, trace = Task(convert(mlp(), "fa")), Trace()
    fit(model, [Pruning(0.75), Regrowth(1, at=1, std=0), trace], max_steps=2)
    feedback, survived = feedback_weight(model.net[2]), trace.masks[0]["net.2.weight"]
    assert float(feedback[~survived].std()) == pytest.approx(float(feedback[survived].std()), rel=0.2)


def test_inactive_gradients_and_feedback_weights_stay_out_of_the_clipping_norm():
    norms = []

    def measure(trainer, model):
        assert not model.net[2].weight.grad[~masks(model)["net.2.weight"]].any()
        norms.append(float(torch.nn.utils.get_total_norm([p.grad for p in forward_parameters(model).values()])))

    fit(Task(convert(mlp(), "kp")), [Pruning(0.75), watch(on_train_batch_end=measure)], gradient_clip_val=1e-2)
    assert norms == pytest.approx([1e-2] * 12, rel=1e-3)


@pytest.mark.parametrize("saver_first", [True, False])
@needs_lightning_2_6
def test_under_the_strategy_a_resume_from_any_batch_is_exact_inside_accumulation_too(saver_first, tmp_path):
    def save(trainer, model):
        trainer.save_checkpoint(tmp_path / f"{trainer.fit_loop.total_batch_idx}.ckpt")

    def run(saver, **options):
        model, callbacks = Task(convert(mlp(), "kp", seed=0)), [*everything(), Pruning(0.8, at="100%")]
        listed = [saver, *callbacks] if saver_first else [*callbacks, saver]
        fit(
            model,
            listed,
            loader(5),
            strategy=InterventionStrategy(),
            accumulate_grad_batches=2,
            max_epochs=3,
            **options,
        )
        return model

    whole = run(watch(on_train_batch_end=save))
    for batch in range(15):
        assert_same_model(run(watch(), ckpt_path=tmp_path / f"{batch}.ckpt"), whole)
