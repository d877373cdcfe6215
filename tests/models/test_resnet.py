import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lightning_interventions.errors import InterventionError
from lightning_interventions.layers.feedback import forward_parameters
from lightning_interventions.models import ResNet
from lightning_interventions.models.resnet import Block, activations_per_image, convolution_weights
from lightning_interventions.rules import convert, count_macs, rule_of

IMAGES = torch.randn(2, 3, 32, 32)


@pytest.mark.parametrize(
    ("depth", "parameters", "macs", "kp_ratio"),
    [(20, 269_722, 40_551_040, 1.3345), (32, 464_154, 68_862_592, 1.3340), (56, 853_018, 125_485_696, 1.3337)],
)
def test_parameters_and_macs(depth, parameters, macs, kp_ratio):
    model = convert(ResNet(depth), "kp")
    assert sum(p.numel() for p in forward_parameters(model).values()) == parameters
    assert convolution_weights(depth) == sum(p.numel() for p in ResNet(depth).blocks.parameters() if p.dim() == 4)
    bp, kp = count_macs(convert(ResNet(depth), "bp"), IMAGES), count_macs(model, IMAGES)
    assert bp.forward == kp.forward == macs
    assert kp.executed == bp.executed == bp.protocol
    assert kp.protocol / bp.protocol == pytest.approx(kp_ratio, abs=1e-4)


@pytest.mark.parametrize("rule", ["bp", "dfa", "kp", "dynamic", "fa", "sign"])
def test_executed_macs_are_what_torch_counts(rule, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # the counter does not know oneDNN's own product
    model = convert(ResNet(8), rule)
    with FlopCounterMode(display=False) as counter:
        model(IMAGES).sum().backward()
    assert 2 * len(IMAGES) * count_macs(model, IMAGES).executed == counter.get_total_flops()


@pytest.mark.parametrize("size", [8, 9])
def test_the_shortcut_strides_and_pads_with_zeros(size):
    block, x = Block(16, 32), torch.rand(2, 16, size, size)
    block.act2.norm.weight.data.zero_()
    output = block(x)
    assert torch.equal(output[:, 8:24], x[:, :, ::2, ::2])
    assert not output[:, :8].any() and not output[:, 24:].any()


def test_populations_and_their_units():
    model, units = convert(ResNet(20), "bp"), []
    for module in rule_of(model).parts.populations.values():
        module.register_forward_hook(lambda _, __, h: units.append(h[0].numel()))
    model(torch.randn(2, 3, 13, 13))
    assert (len(units), sum(units)) == (19, activations_per_image(20, 13))


@pytest.mark.parametrize("depth", [2, 21, -4, 20.0, "20"])
def test_a_bad_depth_is_refused(depth):
    with pytest.raises(InterventionError, match=r"6n\+2"):
        ResNet(depth)
