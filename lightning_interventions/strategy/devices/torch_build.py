"""Whether a torch build can run on a GPU, and which build can.

Run as a script, before anything is installed, it prints pip's arguments for this machine.
"""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

TORCH = "torch==2.14.1 torchvision==0.29.1"
# The last build with Maxwell, Pascal and Volta kernels. The default one needs Turing.
TORCH_FOR_OLD_GPUS = f"{TORCH} --index-url https://download.pytorch.org/whl/cu126"
DEFAULT_BUILD_CAPABILITY = (7, 5)
_OLD_GPU = re.compile(
    r"Model:.*(GTX? (7[45]|9\d|10\d)\d|TITAN (X|V)|Tesla [MPV]\d|Quadro (M|P|GP|GV)\d|P10\d-|MX[1-3]\d\d)",
    re.IGNORECASE,
)


def runs_on(architectures: Sequence[str], capability: tuple[int, int]) -> bool:
    """A binary for sm_60 runs on any 6.x from 6.0 up, and PTX for compute_60 on anything later."""
    for architecture in architectures:
        if match := re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", architecture):
            built_for = (int(match[2]), int(match[3]))
            if built_for <= capability and (match[1] == "compute" or built_for[0] == capability[0]):
                return True
    return False


def pip_arguments(driver: Path = Path("/proc/driver/nvidia/gpus")) -> str:
    """Goes by the driver's list of names, since `nvidia-smi` would open every GPU on a shared host."""
    has_old_gpu = any(_OLD_GPU.search(gpu.read_text()) for gpu in driver.glob("*/information"))
    return TORCH_FOR_OLD_GPUS if has_old_gpu else TORCH


if __name__ == "__main__":
    sys.stdout.write(pip_arguments())
