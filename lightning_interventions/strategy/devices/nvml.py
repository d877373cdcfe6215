"""Reads a policy's GPUs through NVML, without starting CUDA and without opening any other GPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pynvml

from .policy import DevicePolicy, short_host_name


@dataclass(frozen=True)
class Gpu:
    name: str
    index: int
    uuid: str


@contextmanager
def nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def read_gpu(device: int | str) -> Gpu:
    handle = _handle(device)
    return Gpu(pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetIndex(handle), pynvml.nvmlDeviceGetUUID(handle))


def is_busy(gpu: Gpu) -> bool:
    """Whether another process computes on the GPU."""
    try:
        with nvml():
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(_handle(gpu.uuid))
    except pynvml.NVMLError:  # some drivers and containers hide the list; the lease still applies
        return False
    return any(process.pid != os.getpid() for process in processes)


def visible_names() -> list[str]:
    """How CUDA_VISIBLE_DEVICES would name each GPU that this process may see. It opens none."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name.strip() for name in visible.split(",") if name.strip() not in ("", "-1")]
    try:
        with nvml():
            return [str(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []


def allowed_gpus(policy: DevicePolicy) -> list[Gpu]:
    """The policy's GPUs that are present, of the right model, and in CUDA_VISIBLE_DEVICES if that is set."""
    if not policy.is_on_its_host():
        raise policy.violation(f"This host is {short_host_name()}")
    gpus, faults = [], []
    try:
        with nvml():
            for device in policy.devices:
                try:
                    gpu = read_gpu(device)
                except pynvml.NVMLError as error:
                    faults.append(f"GPU {device} cannot be found ({error})")
                    continue
                if policy.allows_model(gpu.name):
                    gpus.append(gpu)
                else:
                    faults.append(f"GPU {device} is a {gpu.name}")
    except pynvml.NVMLError as error:
        raise policy.violation(f"No NVIDIA driver answers ({error})") from error

    if gpus and (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        named = [_named(entry.strip(), gpus) for entry in visible.split(",")]
        gpus = [] if None in named else list(dict.fromkeys(gpu for gpu in named if gpu))
        faults.insert(0, f"CUDA_VISIBLE_DEVICES is {visible!r}")
    if len(gpus) < policy.count:
        raise policy.violation("; ".join(faults) or "Too few GPUs were found")
    return gpus


def _named(entry: str, gpus: list[Gpu]) -> Gpu | None:
    """A number is read as `nvidia-smi` shows it, which is what people mean, though CUDA counts otherwise."""
    is_uuid = entry.startswith("GPU-") and entry != "GPU-"
    return next((gpu for gpu in gpus if entry == str(gpu.index) or (is_uuid and gpu.uuid.startswith(entry))), None)


def _handle(device: int | str) -> object:
    if isinstance(device, int):
        return pynvml.nvmlDeviceGetHandleByIndex(device)
    return pynvml.nvmlDeviceGetHandleByUUID(device)
