"""Chooses how a run's arithmetic is executed.

Rounding differences grow during training, so the choice depends on the config and the device alone,
never on a timing or a cache.
"""

from dataclasses import dataclass

import torch

# A cold compilation takes some twenty seconds, and on a CPU it saves about 0.3 ns a unit.
UNITS_THAT_REPAY_COMPILING = {"cpu": 6e10, "cuda": 1e12}
TRITON_CAPABILITY = (7, 0)


@dataclass(frozen=True)
class ExecutionPath:
    """The default is the plain reference: eager NCHW."""

    channels_last: bool = False
    fused_optimizer: bool = False
    compiled: bool = False
    cuda_graph: bool = False

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format

    def __str__(self) -> str:
        features = [name.replace("_", " ") for name, is_on in vars(self).items() if is_on]
        return f"tuned ({', '.join(features)})" if features else "eager"


def choose_path(mode: str, device: torch.device, units: float) -> ExecutionPath:
    """The path for `mode` (auto, eager or tuned), in a run whose elementwise work is BP's on `units` activations."""
    if mode == "eager":
        return ExecutionPath()
    on_gpu = device.type == "cuda"
    can_compile = not on_gpu or torch.cuda.get_device_capability(device) >= TRITON_CAPABILITY
    return ExecutionPath(
        # cuDNN's channels-last kernels are built for tensor cores, which strict fp32 does not use.
        channels_last=not on_gpu,
        fused_optimizer=True,
        compiled=can_compile and (mode == "tuned" or units >= UNITS_THAT_REPAY_COMPILING[device.type]),
        cuda_graph=on_gpu,
    )
