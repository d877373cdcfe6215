import gc
import os
import random
import re
import sys
import zlib
from collections import defaultdict

import hypothesis
import pytest
from hypothesis.internal.conjecture import providers

# The same examples on every host, however slow it is.
hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")
# Hypothesis also draws literals from whichever of our modules are imported by then, and earlier tests decide that.
pytest.MonkeyPatch().setattr(providers, "is_local_module_file", lambda _: False)


def pytest_configure(config):
    # Unless `-m gpu` asks for one, tests run on the CPU on every host, and so do the processes that they start.
    if not re.search(r"(?<!not )\bgpu\b", config.getoption("markexpr")):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch

    torch.set_num_threads(1)


def seed_global_generators(name):
    """What a module, fixture or test draws depends on its name alone, and not on what has run before it."""
    import numpy as np  # not before `pytest_configure` has set the number of threads
    import torch

    seed = zlib.crc32(name.encode())
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def pytest_collectstart(collector):
    seed_global_generators(collector.name)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    seed_global_generators(fixturedef.argname)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    seed_global_generators(getattr(item, "originalname", item.name))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    sampled = defaultdict(list)
    for item in items:
        if (marker := item.get_closest_marker("sampled")) and not item.get_closest_marker("gpu"):
            sampled[item.function, marker.args[0]].append(item)
    for (_, count), cases in sampled.items():
        kept = {round(place * (len(cases) - 1) / max(count - 1, 1)) for place in range(count)}
        for index in set(range(len(cases))) - kept:
            cases[index].add_marker("slow")
    gc.freeze()  # or each full collection would go through all of torch's objects again


@pytest.fixture(autouse=True)
def _no_real_download(monkeypatch):
    monkeypatch.setattr("torchvision.datasets.CIFAR10.url", "unreachable:")


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    """Lightning and the device policy write variables such as LOCAL_RANK, which must not reach the next test."""
    before = dict(os.environ)
    monkeypatch.setattr("lightning_interventions.redaction._known", set())
    yield
    monkeypatch.undo()
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(autouse=True)
def _own_compiled_code():
    """torch compiles a function only so many times, and tests share functions such as `Sequential.forward`."""
    yield
    if (frames := sys.modules.get("torch._dynamo.convert_frame")) and frames.input_codes.seen:
        sys.modules["torch"].compiler.reset()
