import pytest

from lightning_interventions.experiments.study import runner


@pytest.fixture
def trained(monkeypatch):
    """The families that are trained from now on."""
    families, train = [], runner.train

    def recording(model, candidate, *arguments):
        families.append(candidate.family)
        return train(model, candidate, *arguments)

    monkeypatch.setattr(runner, "train", recording)
    return families
