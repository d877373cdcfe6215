"""The Triton kernels against torch in float64: in Triton's interpreter, and under `pytest -m gpu` on a real GPU."""

from copy import deepcopy
from importlib import import_module

import pytest
import torch
from run_support import after_batches, tiny_run
from torch import nn
from torch.nn import functional, grad

from lightning_interventions.errors import InterventionError
from lightning_interventions.execution.path import CONVOLUTION_CAPABILITY, ExecutionPath
from lightning_interventions.kernels.interface import CompilationError
from lightning_interventions.models import ResNet
from lightning_interventions.models.execution import use_path
from lightning_interventions.reproducibility.precision import strict_fp32, tensor_float_32
from lightning_interventions.rules import DynamicInnovation, audit_invariants, convert, innovation, rule_of
from lightning_interventions.strategy import claim_hardware

operations = pytest.importorskip("lightning_interventions.kernels.gpu.operations", reason="needs Triton")
KERNELS = operations.GpuKernels(convolves=True)
# The interpreter computes with NumPy, which warns of what a kernel masks out, and has no bfloat16.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
TOLERANCES = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "interpreter":
        if torch.cuda.is_available():
            pytest.skip("Triton compiles for the GPU in this process")
        monkeypatch.setattr(operations, "DEVICE_TYPE", "cpu")
    elif not claim_hardware("any").gpus or torch.cuda.get_device_capability() < CONVOLUTION_CAPABILITY:
        pytest.skip("needs a recent GPU, and `-m gpu`")
    with strict_fp32(1):
        yield torch.device(operations.DEVICE_TYPE)


def lower_type(device):
    return torch.bfloat16 if device.type == "cuda" else torch.float16


def assert_near(found, expected, tolerance):
    for index, (ours, exact) in enumerate(zip(found, expected, strict=True)):
        assert ours.shape == exact.shape
        assert (ours.detach().cpu().double() - exact).norm() <= tolerance * exact.double().norm(), index


@pytest.mark.parametrize(
    ("inputs", "outputs", "stride", "size", "is_mixed"),
    [
        (3, 16, 1, (7, 9), False),
        (1, 32, 2, (1, 1), True),
        (16, 16, 1, (11, 9), True),
        (16, 32, 2, (7, 6), False),
        (64, 32, 1, (2, 5), False),
        (32, 64, 3, (8, 7), True),
    ],
)
def test_a_convolution_and_its_gradients_through_a_feedback_weight(device, inputs, outputs, stride, size, is_mixed):
    dtype = lower_type(device) if is_mixed else torch.float32
    layer, x = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), torch.randn(3, inputs, *size)
    weight, feedback = layer.weight.detach().double(), torch.randn_like(layer.weight)
    expected = [functional.conv2d(x.double(), weight, None, stride, 1)]
    error = torch.randn_like(expected[0])
    expected.append(grad.conv2d_weight(x.double(), weight.shape, error, stride, 1))
    expected += [grad.conv2d_input(x.shape, feedback.double(), error, stride, 1)] if inputs > 3 else []
    x = x.to(device).requires_grad_(inputs > 3)
    with torch.autocast(device.type, lower_type(device), enabled=is_mixed):
        y = KERNELS.convolve(layer.to(device), x, feedback.to(device))
    y.backward(error.to(y))
    assert y.dtype == dtype and y.is_contiguous(memory_format=torch.channels_last)
    assert_near([y, layer.weight.grad, x.grad][: len(expected)], expected, TOLERANCES[dtype])


@pytest.mark.gpu
def test_tf32_is_used_only_where_it_is_allowed():
    if not claim_hardware("any").gpus or torch.cuda.get_device_capability() < CONVOLUTION_CAPABILITY:
        pytest.skip("needs a recent GPU, and `-m gpu`")
    layer, x = nn.Conv2d(16, 16, 3, 1, 1, bias=False).cuda(), torch.randn(3, 16, 8, 8).cuda()
    with strict_fp32(1):
        strict = KERNELS.convolve(layer, x)
        with tensor_float_32():
            assert 1e-5 < (KERNELS.convolve(layer, x) - strict).norm() / strict.norm() < 2e-3


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(16, 16, 3, padding=1),
        nn.Conv2d(16, 16, 3, bias=False),
        nn.Conv2d(16, 16, 3, (1, 2), 1, bias=False),
        nn.Conv2d(16, 24, 3, padding=1, bias=False),
        nn.Conv2d(16, 16, 3, padding=1, groups=2, bias=False),
        nn.Conv2d(16, 16, 3, padding=1, padding_mode="reflect", bias=False),
        nn.Conv2d(32, 16, 3, padding=1, bias=False),
        nn.Conv2d(16, 16, 3, padding=1, bias=False).double(),
    ],
    ids=range(8),
)
def test_any_other_convolution_is_left_to_torch(device, layer):
    assert KERNELS.convolve(deepcopy(layer).to(device), torch.ones(2, 16, 4, 4).to(device)) is None


@pytest.mark.parametrize(
    ("shape", "layout", "has_shortcut", "relu", "is_mixed"),
    [
        ((5, 16, 11, 11), torch.channels_last, True, True, False),
        ((5, 6, 11, 11), torch.contiguous_format, False, True, True),
        ((9, 70, 3, 5), torch.contiguous_format, True, False, False),
        ((2, 3, 1, 1), torch.channels_last, True, True, True),
    ],
)
def test_a_norm_with_its_gradients_and_statistics(device, monkeypatch, shape, layout, has_shortcut, relu, is_mixed):
    monkeypatch.setattr(operations.normalisation, "_TILES_AT_A_TIME", 2)
    dtype, plain = lower_type(device) if is_mixed else torch.float32, nn.BatchNorm2d(shape[1], eps=0.1, momentum=0.3)
    for vector in plain.parameters():
        nn.init.normal_(vector)
    x, shortcut, error = (torch.randn(shape).to(dtype, memory_format=layout) for _ in range(3))

    def results(function, norm, convert):
        inputs = [convert(each).detach().requires_grad_() for each in (x + 3, shortcut)[: 1 + has_shortcut]]
        (y := function(inputs[0], inputs[1] if has_shortcut else None, norm, relu)).backward(convert(error))
        return [y, *(each.grad for each in inputs)], [norm.weight.grad, norm.bias.grad, *norm.buffers()]

    def formula(x, shortcut, norm, relu):
        y = norm(x) if shortcut is None else norm(x) + shortcut
        return y.relu() if relu else y

    images, vectors = results(KERNELS.norm_relu, deepcopy(plain).to(device), lambda each: each.to(device))
    expected = results(formula, plain.double(), torch.Tensor.double)
    assert images[0].dtype == dtype and images[0].is_contiguous(memory_format=layout)
    assert_near(images, expected[0], TOLERANCES[dtype])
    assert_near(vectors, expected[1], 1e-5)


def test_a_norm_loses_no_digits_to_a_large_mean_and_hides_no_nan(device):
    x = 1e4 + torch.randn(5, 2, 31, 31)
    x[0, 1, 0, 0] = torch.nan
    y = KERNELS.norm_relu(x.to(device), None, norm := nn.BatchNorm2d(2, momentum=1.0).to(device), True)
    assert norm.running_var[0].item() == pytest.approx(x[:, 0].double().var().item(), rel=1e-3)
    assert y[:, 1].isnan().all() and y[:, 0].isfinite().all()


@pytest.mark.parametrize(("examples", "strength", "is_mixed"), [(1, 4, False), (20, 1e6, False), (150, 4, True)])
def test_the_teaching_signal_and_its_audit(device, examples, strength, is_mixed):
    dtype, shape = lower_type(device) if is_mixed else torch.float32, (examples, 5, 3, 3)
    instruction, activity = torch.randn(shape).to(dtype), torch.randn(shape).relu().to(dtype)
    activity[:, 0], activity[:, 1] = 0, 0.3
    by_unit = [strength * torch.randn(1, *shape[1:], dtype=torch.float64) for _ in range(3)]
    signals = (instruction, activity, *by_unit)
    on_device = [each.to(device) for each in signals]
    taught = KERNELS.teach(*on_device)
    assert taught.dtype == dtype
    assert_near([taught], [innovation.teaching(*signals, DynamicInnovation.expect)], TOLERANCES[dtype])
    invariants, sums = innovation.inspect(1.5 * taught.cpu(), *signals, DynamicInnovation.expect)
    found = KERNELS.inspect(1.5 * taught, *on_device)
    torch.testing.assert_close(found[0].cpu(), invariants, rtol=1e-9, atol=1e-12 * strength)
    assert_near([found[1]], [sums], 1e-12)


def tuned_and_plain(device, rule):
    plain, images = convert(ResNet(8, channels=1), rule, seed=0), torch.randn(6, 1, 4, 4)
    functional.cross_entropy(plain(images), torch.arange(6)).backward()
    plain.zero_grad()
    use_path(tuned := deepcopy(plain).to(device), ExecutionPath(True, True, compiled=True, cuda_graph=True), 6)
    return tuned, plain, images


@pytest.mark.parametrize("rule", ["dynamic", "dfa", "bp"])
@pytest.mark.sampled(1)
def test_a_resnets_whole_pass_runs_on_the_kernels(device, rule):
    tuned, plain, images = tuned_and_plain(device, rule)
    functional.cross_entropy(plain(images), torch.arange(6)).backward()
    deepcopy(tuned)(images.to(device)).sum().backward()  # a kernel's first use runs torch beside it
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        functional.cross_entropy(tuned(images.to(device)), torch.arange(6, device=device)).backward()
    assert not [event.name for event in profile.events() if "aten::conv" in event.name or "batch_norm" in event.name]
    found, expected = ([p.grad for p in each.parameters() if p.grad is not None] for each in (tuned, plain))
    assert_near(found, expected, 2e-4)


@pytest.mark.sampled(0)
def test_the_projection_holds_the_limits_at_a_million(device):
    tuned, _, images = tuned_and_plain(device, "dynamic")
    for population in rule_of(tuned).populations():
        population.get("traffic_gain").mul_(1e6)
    found = audit_invariants(tuned, images.to(device), torch.arange(6, device=device))
    assert found["traffic_to_instruction"] > 1e6
    assert max(found["instruction_error"], found["traffic_ratio"], found["soma_slope"]) < 1e-5
    assert found["leakage"] == 0


def miscompile(monkeypatch, name, output, error=100.0):
    """One value that the named kernel writes to its `output`th argument is wrong."""
    module_name, kernel_name = name.split(".")
    module = import_module(f"lightning_interventions.kernels.gpu.{module_name}")
    launch = module.launch

    def launch_wrongly(kernel, grid, *arguments, **constants):
        launch(kernel, grid, *arguments, **constants)
        if kernel is getattr(module, kernel_name):
            arguments[output][(-1,) * arguments[output].ndim] += error

    monkeypatch.setattr(module, "launch", launch_wrongly)
    monkeypatch.setattr("lightning_interventions.kernels.gpu.cross_check._passed", set())


@pytest.mark.parametrize(
    ("name", "output", "error", "operation"),
    [
        ("convolution._convolve", 2, 2.0, "convolution.forward"),
        ("convolution._correlate", 2, torch.nan, "convolution.weight_gradient"),
        ("normalisation._statistics", 3, 1.0, "normalisation.forward"),
        ("normalisation._normalise", 5, 1.0, "normalisation.forward"),
        ("normalisation._input_gradients", 6, 5.0, "normalisation.backward"),
        ("innovation._teach", 0, 1.0, "innovation.teaching"),
    ],
)
def test_a_kernel_that_gets_one_value_wrong_is_refused(device, monkeypatch, name, output, error, operation):
    miscompile(monkeypatch, name, output, error)
    x, by_unit = torch.randn(2, 16, 2, 2, device=device), torch.ones(3, 1, 16, 2, 2, device=device).double()
    layer, norm = nn.Conv2d(16, 16, 3, 1, 1, bias=False).to(device), nn.BatchNorm2d(16).to(device)
    with pytest.raises(CompilationError, match=f"{operation} disagrees with torch"):
        KERNELS.norm_relu(KERNELS.convolve(layer, x), None, norm, True).sum().backward()
        KERNELS.teach(x, x, *by_unit)


def test_a_kernels_trial_draws_no_random_number_of_the_run(device, monkeypatch):
    monkeypatch.setattr("lightning_interventions.kernels.gpu.cross_check._passed", set())
    x, norm, before = torch.ones(2, 3, 2, 2, device=device), nn.BatchNorm2d(3).to(device), torch.get_rng_state()
    KERNELS.norm_relu(x, None, norm, True)
    assert torch.equal(torch.get_rng_state(), before) and norm.num_batches_tracked == 1


@pytest.fixture
def run(device, monkeypatch):
    def run(folder, path, *observers):
        monkeypatch.setattr("lightning_interventions.experiments.train.path.choose_path", lambda *_: path)
        hardware = "any" if device.type == "cuda" else "cpu"
        return tiny_run(folder, f"hardware={hardware}", "epochs=1", "batch_size=8", observers=observers)

    return run


def test_a_run_whose_kernel_is_wrong_says_so_and_trains_on_torchs(run, monkeypatch, tmp_path, capsys):
    miscompile(monkeypatch, "normalisation._normalise", 5)
    record = run(tmp_path / "wrong", ExecutionPath(compiled=True))
    assert "normalisation.forward disagrees with torch" in capsys.readouterr().err
    assert not record["execution"]["compiled"]
    assert record["weights_sha256"] == run(tmp_path / "plain", ExecutionPath())["weights_sha256"]


def test_a_kernel_that_fails_after_the_start_ends_the_run_with_its_cause(run, monkeypatch, tmp_path):
    spoil = after_batches([1], lambda _: miscompile(monkeypatch, "normalisation._normalise", 5))
    with pytest.raises(InterventionError, match=r"disagrees with torch.*fresh=true execution=eager"):
        run(tmp_path, ExecutionPath(compiled=True), spoil)
