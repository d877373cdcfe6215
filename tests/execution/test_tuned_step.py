from concurrent.futures import ThreadPoolExecutor

import pytest
import pytorch_lightning as pl
import torch
from foreign_project import QUIET, in_order
from run_support import RULES
from stand_in_gpu import GPU, stand_in_gpu
from torch.nn import functional

from lightning_interventions import InterventionStrategy, declare_phase
from lightning_interventions.callbacks import Modulation, NoiseSchedule, Pruning
from lightning_interventions.execution.graph import GraphedLoss
from lightning_interventions.execution.kernels import compile_kernel
from lightning_interventions.execution.path import ExecutionPath, choose_path
from lightning_interventions.layers.structure import mark_restructured
from lightning_interventions.models import Classifier, ResNet
from lightning_interventions.models.recipe import Recipe
from lightning_interventions.reproducibility.determinism import deterministic_kernels
from lightning_interventions.rules import DirectFeedbackAlignment, audit_invariants, convert, rule_of

CPU = torch.device("cpu")
KERNELS = choose_path("tuned", CPU, units=0)
# A rule's compiled functions, built for the CPU.
COMPILED = ExecutionPath(channels_last=True, fused_optimizer=True, compiled=True)


def batch(seed, size=16, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(size, 1, 8, 8, generator=generator).to(dtype), torch.randint(10, (size,), generator=generator)


def classifier(rule, dtype=torch.float32):
    rule = DirectFeedbackAlignment(shared=True) if rule == "shared dfa" else rule
    network = convert(ResNet(8, channels=1).to(dtype), rule, seed=0)
    images, labels = batch(0, dtype=dtype)
    functional.cross_entropy(network(images), labels).backward()
    return Classifier(network, Recipe())


def changes(model, batches, **options):
    before = {name: value.clone() for name, value in model.state_dict().items()}
    options = QUIET | {"strategy": InterventionStrategy(), "enable_checkpointing": False, "max_epochs": 1} | options
    pl.Trainer(**options).fit(model, in_order(batches))
    return {name: model.state_dict()[name] - value for name, value in before.items()}


def assert_near(actual, expected, tolerance):
    for name, change in expected.items():
        assert (actual[name] - change).double().norm() <= tolerance * change.double().norm(), name


@pytest.mark.parametrize(
    ("rule", "path"), [*((rule, KERNELS) for rule in [*RULES, "shared dfa"]), ("dynamic", COMPILED)]
)
def test_one_tuned_step_matches_one_eager_step(rule, path):
    tuned = classifier(rule)
    tuned.use(path, batch_size=16)
    assert_near(changes(tuned, [batch(1)]), changes(classifier(rule), [batch(1)]), 2e-4)


@pytest.mark.parametrize("rule", ["bp", "dfa", "dynamic"])
def test_the_kernels_do_every_convolution_under_masks_noise_and_modulation(rule):
    def step(model):
        callbacks = [Pruning(0.8), NoiseSchedule(0.3, seed=0), Modulation(0.7, "tanh", sites="*.act1.relu")]
        return changes(model, [batch(1)], callbacks=callbacks)

    (tuned := classifier(rule)).use(KERNELS, batch_size=16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = step(tuned)
        tuned.eval()(batch(2)[0])
    assert not [event.name for event in profile.events() if "aten::conv" in event.name]
    assert_near(found, step(classifier(rule)), 2e-4)


@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_the_tuned_arithmetic_is_the_eager_arithmetic_in_float64(rule, is_hooked):
    eager, tuned = classifier(rule, torch.float64), classifier(rule, torch.float64)
    tuned.use(ExecutionPath(channels_last=True, fused_optimizer=True), batch_size=16)
    for model in (eager, tuned) if is_hooked else ():
        model.network.blocks[1].act2.relu.register_forward_hook(lambda _, __, h: 0.5 * h)
    batches = [batch(1, dtype=torch.float64)]
    assert_near(changes(tuned, batches, precision="64-true"), changes(eager, batches, precision="64-true"), 1e-10)


@pytest.mark.parametrize("path", [KERNELS, COMPILED])
@pytest.mark.slow
def test_the_tuned_projection_holds_the_limits_at_a_million(path):
    model = classifier("dynamic")
    for population in rule_of(model.network).populations():
        population.get("traffic_gain").mul_(1e6)
    model.use(path, batch_size=16)
    found = audit_invariants(model.network, *model.to_memory_format(batch(1)))
    assert found["traffic_to_instruction"] > 1e6
    assert max(found["instruction_error"], found["traffic_ratio"], found["soma_slope"]) < 1e-5
    assert found["leakage"] == 0


def test_auto_uses_the_cpus_kernels_always_and_compiles_for_a_gpu_where_that_repays(monkeypatch):
    assert choose_path("eager", CPU, 1e15) == ExecutionPath()
    assert choose_path("auto", CPU, 0) == KERNELS and KERNELS.cpu_kernels
    for capability, compiled in (((6, 1), False), ((9, 0), True)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, capability=capability: capability)
        path = choose_path("tuned", torch.device("cuda"), 0)
        assert path == ExecutionPath(fused_optimizer=True, compiled=compiled, cuda_graph=True)
    assert [choose_path("auto", torch.device("cuda"), units).compiled for units in (1e9, 1e13)] == [False, True]


def reset_at_batch_2(trainer, _, __, batch_idx):
    if batch_idx == 2:
        declare_phase(trainer, "test")


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.sampled(2)
def test_a_replayed_step_works_with_accumulation_clipping_a_reset_and_a_short_batch(rule):
    batches = [*(batch(seed) for seed in range(1, 6)), batch(6, size=5)]
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    options["callbacks"] = pl.callbacks.LambdaCallback(on_train_batch_start=reset_at_batch_2)
    with stand_in_gpu() as gpu:
        (graphed := classifier(rule)).use(ExecutionPath(cuda_graph=True), batch_size=16)
        found = changes(graphed, batches, **options)
    assert_near(found, changes(classifier(rule), batches, **options), 1e-4)
    assert len(gpu.graphs) == 2


def freeze_and_unfreeze(trainer, model, _, batch_idx):
    model.network.act.norm.train(batch_idx != 1)
    model.network.stem.requires_grad_(batch_idx > 0)


def test_a_graph_follows_a_callback_that_freezes_layers():
    batches = [batch(seed) for seed in (1, 2, 3, 4)]
    callback = pl.callbacks.LambdaCallback(on_train_batch_start=freeze_and_unfreeze)
    with stand_in_gpu() as gpu:
        (graphed := classifier("bp")).use(ExecutionPath(cuda_graph=True), batch_size=16)
        found = changes(graphed, batches, callbacks=callback)
    assert_near(found, changes(classifier("bp"), batches, callbacks=callback), 1e-4)
    assert len(gpu.graphs) == 3


def test_a_change_of_structure_or_of_precision_recaptures():
    with stand_in_gpu() as gpu:
        objective = GraphedLoss(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10)).to(GPU))
        images, labels = (part.to(GPU) for part in batch(1))
        for expected in (1, 1):
            objective(images, labels)
            assert len(gpu.graphs) == expected
        mark_restructured()
        assert objective(images, labels)[1].dtype == torch.float32
        with torch.autocast("cpu", torch.bfloat16):
            assert objective(images, labels)[1].dtype == torch.bfloat16
    assert len(gpu.graphs) == 3


def test_a_kernel_that_another_thread_compiles_is_deterministic(monkeypatch):
    from torch import _inductor

    if "deterministic" not in _inductor.list_options():
        pytest.skip("This torch's compiler has no such mode.")
    seen = []

    def note_mode(traced, examples, options):
        with _inductor.config.patch(options):
            seen.append(_inductor.config.deterministic)
        return traced

    monkeypatch.setattr(_inductor, "compile", note_mode)
    kernel = compile_kernel(lambda x: -x, 2, torch.contiguous_format)
    with ThreadPoolExecutor(1) as backward_thread:
        backward_thread.submit(kernel, torch.ones(2)).result()
        with deterministic_kernels():
            backward_thread.submit(kernel, torch.ones(2)).result()
    assert seen == [False, True]


def test_compiling_a_kernel_leaves_other_compiled_code_and_the_compilers_settings_alone():
    from torch._inductor import config

    compilations = []
    users_own = torch.compile(lambda x: x + 1, backend=lambda graph, _: (compilations.append(graph), graph)[1])
    users_own(torch.ones(2))
    settings, random_state = config.get_config_copy(), torch.get_rng_state()
    assert compile_kernel(torch.neg, 2, torch.contiguous_format)(torch.ones(2)).tolist() == [-1, -1]
    users_own(torch.ones(2))
    assert len(compilations) == 1
    assert config.get_config_copy() == settings
    assert torch.equal(torch.get_rng_state(), random_state)
