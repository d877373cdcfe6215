from types import SimpleNamespace

import pytest

from lightning_interventions.errors import InterventionError
from lightning_interventions.memory import require_memory


@pytest.mark.parametrize(("needed", "shown"), [(3 * 2**29, "1.5 GiB"), (10**400, "GiB")])
def test_a_job_that_does_not_fit_is_refused_with_both_sizes(monkeypatch, needed, shown):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=2**29))
    require_memory(2**28, "This", "ask for less")
    with pytest.raises(InterventionError, match=rf"^This needs .*{shown} of memory, but 0.5 GiB is free: ask for less"):
        require_memory(needed, "This", "ask for less")
