"""Which modules count as layers, activations and normalisations."""

from torch import nn

Conv = nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
LinearOrConv = nn.Linear | Conv
BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm
InstanceNorm = nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d
Embedding = nn.Embedding | nn.EmbeddingBag

_OTHER_LAYERS = nn.Bilinear | nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention

_ACTIVATIONS = (
    nn.CELU, nn.ELU, nn.GELU, nn.Hardsigmoid, nn.Hardswish, nn.Hardtanh, nn.LeakyReLU, nn.Mish, nn.PReLU,
    nn.ReLU, nn.RReLU, nn.SELU, nn.SiLU, nn.Sigmoid, nn.Softplus, nn.Softsign, nn.Tanh,
)  # fmt: skip

# Libraries that define activation classes of their own, matched by name so that none is imported.
_LIBRARIES = ("transformers.activations", "timm.layers.activations")


def is_layer(module: nn.Module) -> bool:
    """Whether the module multiplies by weight matrices: a linear, convolutional, recurrent or attention layer."""
    return isinstance(module, LinearOrConv | _OTHER_LAYERS) or is_transposed_linear(module)


def is_transposed_linear(module: nn.Module) -> bool:
    """Hugging Face's `Conv1D`, the linear layer of GPT-2, whose weight is stored inputs first."""
    return type(module).__name__ == "Conv1D"


def is_activation(module: nn.Module) -> bool:
    return isinstance(module, _ACTIVATIONS) or type(module).__module__.startswith(_LIBRARIES)


def is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None
