"""Chooses how a run's arithmetic is executed.

Rounding differences grow during training, so the choice depends on the config and the device alone,
never on a timing or a cache.
"""

from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch
from torch import nn

from lightning_interventions.kernels.interface import Kernels

# A GPU's cold compilation takes some twenty seconds.
UNITS_THAT_REPAY_COMPILING = 1e12
TRITON_CAPABILITY = (7, 0)
# Triton supports matrix products from here on.
CONVOLUTION_CAPABILITY = (8, 0)
# The first GPUs whose tensor cores serve each precision.
TENSOR_CORE_CAPABILITY = {"16-mixed": (7, 0), "bf16-mixed": (8, 0), "tf32": (8, 0)}


@dataclass(frozen=True)
class ExecutionPath:
    """The default is the plain reference: eager NCHW."""

    channels_last: bool = False
    fused_optimizer: bool = False
    compiled: bool = False
    cuda_graph: bool = False
    cpu_kernels: bool = False
    sparse_kernels: bool = False

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format

    def load_kernels(self) -> Kernels | None:
        if self.compiled:
            from lightning_interventions.kernels.gpu.operations import GpuKernels  # a CPU's torch has no Triton

            # Outside a graph, starting a Triton kernel takes longer than cuDNN's convolution does.
            return GpuKernels(convolves=self.channels_last and self.cuda_graph)
        if not self.cpu_kernels:
            return None
        from lightning_interventions.kernels.operations import CpuKernels  # importing Numba takes a second

        return CpuKernels()

    def __str__(self) -> str:
        features = [name.replace("_", " ") for name, is_on in vars(self).items() if is_on]
        return f"tuned ({', '.join(features)})" if features else "eager"


def with_own_convolutions(path: ExecutionPath, device: torch.device, network: nn.Module) -> ExecutionPath:
    """Strict fp32 is channels-last too, if no convolution is then left to cuDNN."""
    if not (path.compiled and path.cuda_graph) or torch.cuda.get_device_capability(device) < CONVOLUTION_CAPABILITY:
        return path
    from lightning_interventions.kernels.gpu.operations import suits_kernels

    layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    return replace(path, channels_last=True) if layers and all(map(suits_kernels, layers)) else path


def choose_path(mode: str, device: torch.device, units: float, precision: str = "32") -> ExecutionPath:
    """The path for `mode` (auto, eager or tuned), in a run whose elementwise work is BP's on `units` activations."""
    if mode == "eager":
        return ExecutionPath()
    if device.type != "cuda":
        return ExecutionPath(channels_last=True, fused_optimizer=True, cpu_kernels=True)
    repays = mode == "tuned" or units >= UNITS_THAT_REPAY_COMPILING
    capability = torch.cuda.get_device_capability(device)
    return ExecutionPath(
        # cuDNN's channels-last kernels are built for tensor cores, which strict fp32 does not use.
        channels_last=precision in TENSOR_CORE_CAPABILITY and capability >= TENSOR_CORE_CAPABILITY[precision],
        fused_optimizer=True,
        compiled=capability >= TRITON_CAPABILITY and repays and find_spec("triton") is not None,
        cuda_graph=precision != "16-mixed",  # a graph's backward pass runs before the loss is scaled
    )
