import lightning
import pytest
import torch
from study_support import by_label, compose, of_family, own_loaders, own_model, quickly, tiny_study
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler

from lightning_interventions import masks, restore, run_study
from lightning_interventions.cli import study as command
from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.study.candidates import listed
from lightning_interventions.experiments.study.config import check_study, study_folder
from lightning_interventions.report import write_report
from lightning_interventions.reproducibility.digest import digest

SHORT = {"epochs": 3, "sparsity": 0.7, "hardware": "cpu", "progress_bar": False}
SHORT |= {"regrowth": {"epochs": 1}, "noise": {"epochs": 2}, "modulation": {"epochs": 1}}


def test_the_published_network_regrows_the_published_count_and_the_sharp_certificate_reaches_further(tmp_path):
    keys = ("epochs=2", "regrowth.epochs=1", "noise=null", "modulation.epochs=1", "data.test_size=200")
    found = tiny_study(tmp_path, *keys, base=["hardware=cpu", "workers=1", "stress.profile=[]"])
    regrowth = of_family(found, "regrowth")
    assert (regrowth["budget"]["weights"], regrowth["budget"]["births"]) == (395_264, 187_749)
    assert regrowth["zero_score_births"] > 187_749 / 4 and regrowth["acute"]["standard"] > 0.99
    reach = regrowth["certificate"]["reach"]
    assert reach["sharp"] > 15 * reach["published"] > 0


def test_the_recipes_hold_the_published_candidates():
    for recipe, candidates, epochs in (("headline", 3, 145), ("grid", 31, 1135)):
        check_study(config := compose(f"experiment={recipe}"))
        candidates = listed(config, 0)
        assert (len(set(candidates)), config["epochs"] + sum(b.setting["epochs"] for b in candidates)) == (
            candidates,
            epochs,
        )


def test_a_resnet_on_images_gets_everything_but_a_certificate(tmp_path):
    keys = ("data=digits", "data.train_size=100", "data.test_size=50", "depth=8", "epochs=2", "sparsity=0.5")
    short = (f"{family}.epochs=1" for family in ("regrowth", "noise", "modulation"))
    found = tiny_study(tmp_path, *keys, *short, base=["hardware=cpu", "stress.profile=[]"])
    assert found["model"] == "ResNet" and len(found["candidates"]) == 4
    assert of_family(found, "regrowth")["budget"]["other_change"] > 0 and of_family(found, "modulation")["removed"]
    assert "No certificate. The proof does not cover this model" in write_report(tmp_path).read_text()


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_users_module_and_loaders_are_studied_and_left_as_they_were(tmp_path, own_generator):
    model, generator = own_model(lightning.LightningModule)(), torch.Generator().manual_seed(5)
    loaders = own_loaders(generator=generator if own_generator else None)

    def state():
        return digest([*model.parameters(), generator.get_state(), torch.get_rng_state()])

    before = state()
    found = quickly(run_study, model, *loaders, out=tmp_path / "all", **SHORT)
    assert state() == before and not masks(model)
    assert of_family(found, "regrowth")["acute"]["standard"] > 0.6
    assert of_family(found, "regrowth")["certificate"]["refused"] is None

    torch.manual_seed(1)
    generator.manual_seed(6)
    fewer = quickly(run_study, model, *loaders, out=tmp_path / "fewer", **SHORT | {"regrowth": None})
    assert len(fewer["candidates"]) == 3 and by_label(fewer).items() <= by_label(found).items()


def test_a_branch_trains_the_users_own_optimizer_at_the_familys_rate(tmp_path):
    rates = []

    class Watched(own_model()):
        def on_before_optimizer_step(self, optimizer):
            rates.append(optimizer.param_groups[0]["lr"])

    quickly(run_study, Watched, *own_loaders(), out=tmp_path, **SHORT | {"regrowth": None, "modulation": None})
    assert rates == pytest.approx([0.3] * 4 + [0.15] * 4 + [0.075] * 4 + [1e-5] * 8)


def test_a_scheduler_that_needs_validation_stops_the_baseline_and_no_branch(tmp_path):
    class Patient(own_model()):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
            scheduler = {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": "val_loss"}
            return {"optimizer": optimizer, "lr_scheduler": scheduler}

    with pytest.raises(InterventionError, match="runs no validation"):
        quickly(run_study, Patient, *own_loaders(), out=tmp_path, **SHORT)
    assert len(quickly(run_study, Patient, *own_loaders(), out=tmp_path, **SHORT | {"epochs": 0})["candidates"]) == 4


@pytest.mark.parametrize(("metric", "reason"), [("loss", "early stopping"), ("val_loss", "runs no validation")])
@pytest.mark.filterwarnings("ignore:Training stopped at step")
def test_early_stopping_cannot_leave_an_unpruned_baseline(tmp_path, metric, reason):
    class Hasty(own_model(lightning.LightningModule)):
        def configure_callbacks(self):
            return [lightning.pytorch.callbacks.EarlyStopping(metric, min_delta=9, patience=1)]

    with pytest.raises(InterventionError, match=reason):
        quickly(run_study, Hasty, *own_loaders(), out=tmp_path, **SHORT | {"regrowth": None})
    assert not list(tmp_path.rglob("*.ckpt"))


@pytest.mark.parametrize("epochs", [0, 2])
def test_the_baseline_has_the_batch_statistics_of_its_pruned_weights_unless_they_are_frozen(tmp_path, epochs):
    def build():
        model = own_model()()
        model.body.insert(1, torch.nn.BatchNorm1d(24))
        model.body.append(torch.nn.BatchNorm1d(24).eval())
        return model

    train, held_out = own_loaders()
    quickly(run_study, build, train, held_out, out=tmp_path, **SHORT | {"epochs": epochs, "noise": None})
    body = restore(build(), next(tmp_path.glob("candidates/seed-0/pruned*.ckpt"))).body
    torch.testing.assert_close(body[1].running_mean, body[0](train.dataset.tensors[0]).mean(0))
    assert not body[-1].running_mean.any()


def test_a_list_of_batches_trains_as_a_loader_does(tmp_path):
    train, held_out = (DataLoader(each.dataset, 50) for each in own_loaders())
    keys = SHORT | {"noise": None, "modulation": None}
    by_loader = quickly(run_study, own_model(), train, held_out, out=tmp_path / "loader", **keys)
    by_list = quickly(run_study, own_model(), list(train), list(held_out), out=tmp_path / "list", **keys)
    assert by_list["candidates"] == by_loader["candidates"]


def test_a_challenge_that_would_empty_a_layer_is_named_as_the_cause(tmp_path):
    with pytest.raises(InterventionError, match=r"challenge=0\.99 removes too much"):
        tiny_study(tmp_path, "allocation=global", "challenge=0.99")


def test_the_recipe_for_training_is_refused():
    with pytest.raises(InterventionError, match="is a recipe for `interventions train`"):
        command.main(["experiment=quickstart", "depth=9"])


def test_a_trained_model_is_only_pruned_and_its_folder_refuses_another(tmp_path):
    model, keys = own_model()(), SHORT | {"epochs": 0, "exclude": "head", "sites": "body.0", "modulation": None}
    found = quickly(run_study, model, *own_loaders(), out=tmp_path, seed=range(2), **keys)
    pruned = restore(own_model()(), next(tmp_path.glob("candidates/seed-1/pruned*.ckpt")))
    assert list(masks(pruned)) == ["body.0.weight"] and found["candidates"][0]["certificate"]["refused"]
    assert torch.equal(pruned.body[0].weight, model.body[0].weight * masks(pruned)["body.0.weight"])
    with pytest.raises(InterventionError, match="the model or data differs"):
        quickly(run_study, own_model()(), *own_loaders(), out=tmp_path, **keys)


def test_a_folder_never_answers_for_another_rate_loss_or_training_step(tmp_path):
    def study(rate=0.1, base=own_model(), loss=lambda model, batch: model(batch[0]).sum()):  # noqa: B008
        torch.manual_seed(0)
        model = base()
        model.rate = rate
        keys = SHORT | {"epochs": 0, "noise": None, "modulation": None}
        return quickly(run_study, model, *own_loaders(), out=tmp_path, loss=loss, **keys)

    edited = own_model()
    edited.training_step = lambda self, batch, batch_idx: self(batch[0]).sum()
    assert study() == study(base=own_model())
    for change in ({"rate": 0.2}, {"base": edited}, {"loss": lambda model, batch: model(batch[0]).mean()}):
        with pytest.raises(InterventionError, match="the model or data differs"):
            study(**change)


def test_the_training_data_is_not_held_out_unless_samplers_split_it(tmp_path):
    dataset, keys = own_loaders()[0].dataset, SHORT | {"epochs": 0, "regrowth": None, "noise": None}
    with pytest.raises(InterventionError, match="is the training data"):
        run_study(own_model()(), DataLoader(dataset, 50, shuffle=True), DataLoader(dataset, 9), out=tmp_path, **keys)
    first, nested = Subset(dataset, range(150)), Subset(Subset(dataset, range(100, 200)), range(40, 100))
    for held_out, shared in ((dataset, 150), (nested, 10)):
        with pytest.raises(InterventionError, match=f"has {shared} training examples"):
            run_study(own_model()(), DataLoader(first, 50), DataLoader(held_out, 50), out=tmp_path, **keys)
    split = (DataLoader(dataset, 50, sampler=SubsetRandomSampler(part)) for part in (range(150), range(150, 200)))
    assert quickly(run_study, own_model()(), *split, out=tmp_path, **keys)["examples"] == {"train": 150, "held_out": 50}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"batch_size": 8}, "batch_size would have no effect"),
        ({"noise": {"rate": 1}}, "Unknown key 'noise.rate'"),
        ({"model": torch.nn.Linear(6, 3)}, "must be a LightningModule"),
        ({"train": iter([])}, "read many times"),
        ({"train": own_loaders(num_workers=1, persistent_workers=True)[0]}, "persistent workers"),
        ({"held_out": [{"inputs": torch.zeros(1, 6)}]}, "must begin with two tensors"),
        ({"regrowth": {"scoring_batches": [4, 30]}}, "no effect above 4"),
        ({"sites": "nowhere"}, "matches nothing"),
        ({"sites": "body.0"}, "no activation to change"),
    ],
)
def test_what_a_study_cannot_use_is_refused_before_any_training(tmp_path, change, reason):
    train, held_out = own_loaders()
    with pytest.raises(InterventionError, match=reason):
        run_study(**{"model": own_model()(), "train": train, "held_out": held_out, "out": tmp_path} | SHORT | change)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ("depth=20", "depth has no effect"),
        ("data=digits widths=[4]", "widths has no effect"),
        ("model=resnet", "needs images"),
        ("regrowth.fraction=1.5", "regrowth.fraction must be"),
        ("seed=[1,1]", "without repeats"),
        ("target=0", "target must be"),
        ("signed_regrowth.lr=0.1", "signed_regrowth.fraction is null"),
        ("calibration.slope=1", "there is no target"),
        ("target=1 calibration.error=0.1", "calibration.slope is null"),
        ("target=1 noise=null search.noise=epochs", "noise is left out"),
        ("target=1 search.noise=damping", "one of epochs, lr"),
        ("noise=null regrowth=null target=1", "at least two"),
        ("noise=null regrowth=null modulation=null", "nothing to compare"),
        ("sparsity=0", "nothing to regrow"),
        ("hardware.devices=2", "one device"),
        ("+noise.sigma=1", "Unknown key"),
    ],
)
def test_a_key_that_cannot_act_is_refused(keys, reason):
    with pytest.raises(InterventionError, match=reason):
        check_study(compose(*keys.split()))


def test_the_folder_follows_the_keys_that_affect_the_result():
    keys = ([], ["workers=2", "progress_bar=false"], ["target=0.002"], ["seed=1"])
    folders = [study_folder(compose(*each)) for each in keys]
    assert folders[0] == folders[1] and len(set(folders)) == 3
