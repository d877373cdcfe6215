"""A host with eight mixed GPUs: a fake NVML, and a fake CUDA that counts them in another order."""

import os
from types import SimpleNamespace

import pynvml
import torch

from lightning_interventions.strategy.devices import leases

NAMES = ["NVIDIA TITAN RTX", *["NVIDIA GeForce GTX 1080 Ti"] * 2, *["NVIDIA GeForce GTX 1080"] * 5]
CUDA_ORDER = [0, 2, 1, 7, 6, 5, 4, 3]


def uuid(index):
    return f"GPU-{str(index) * 8}-0000-0000-0000-000000000000"


class FakeHost:
    def __init__(self, monkeypatch, lease_folder, host="timan107.cs.example.edu"):
        self.names, self.architectures = list(NAMES), ["sm_50", "sm_60", "sm_70", "sm_90"]
        self.has_driver, self.busy, self.opened, self.memory_fractions = True, set(), set(), []
        self.cuda_sees, self.is_initialized = None, False
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr("socket.gethostname", lambda: host)
        monkeypatch.setattr(leases, "LEASE_FOLDER", lease_folder)
        monkeypatch.setattr(leases, "POLL_SECONDS", 0.05)
        nvml = {
            "nvmlInit": self._start_nvml,
            "nvmlShutdown": lambda: None,
            "nvmlDeviceGetHandleByIndex": self._open,
            "nvmlDeviceGetHandleByUUID": lambda name: self._open(self._index(name)),
            "nvmlDeviceGetName": lambda index: self.names[index],
            "nvmlDeviceGetIndex": lambda index: index,
            "nvmlDeviceGetUUID": uuid,
            "nvmlDeviceGetComputeRunningProcesses": lambda index: [SimpleNamespace(pid=-1)] * (index in self.busy),
        }
        cuda = {
            "is_available": lambda: bool(self._start_driver()),
            "init": lambda: (self._start_driver(), setattr(self, "is_initialized", True)),
            "is_initialized": lambda: self.is_initialized,
            "device_count": lambda: len(self.cuda_sees if self.is_initialized else self._visible()),
            "get_device_properties": self._properties,
            "get_arch_list": lambda: self.architectures,
            "set_per_process_memory_fraction": lambda fraction, device: self.memory_fractions.append(fraction),
        }
        for library, functions in ((pynvml, nvml), (torch.cuda, cuda)):
            for name, function in functions.items():
                monkeypatch.setattr(library, name, function)

    def _start_nvml(self):
        if not self.has_driver:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)

    def _index(self, name):
        return next((index for index in range(8) if uuid(index).startswith(name)), 99)

    def _open(self, index):
        if index >= len(self.names):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_INVALID_ARGUMENT)
        self.opened.add(index)
        return index

    def _visible(self):
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
            return CUDA_ORDER
        return [CUDA_ORDER[int(name)] if name.isdigit() else self._index(name) for name in visible.split(",") if name]

    def _start_driver(self):
        """As the real one does, it reads the visibility once."""
        if self.cuda_sees is None:
            self.cuda_sees = self._visible()
        return self.cuda_sees

    def _properties(self, device):
        torch.cuda.init()
        index = self.cuda_sees[getattr(device, "index", device)]
        major, minor = (7, 5) if "RTX" in self.names[index] else (6, 1)
        return SimpleNamespace(
            name=self.names[index], uuid=uuid(index)[4:], major=major, minor=minor, total_memory=10 * 2**30
        )
