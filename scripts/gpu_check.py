"""Checks the GPU path on this machine's GPU, and times it beside the plain recipe.

It exits with 1 if a check fails. `--hardware cpu` rehearses it where there is no GPU.
"""

import argparse
import logging
import os
import signal
import sys
import tempfile
import warnings
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from epoch_race import Course, race, write_noise_images
from pytorch_lightning.callbacks import LambdaCallback

from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.train.run import train
from lightning_interventions.strategy import Interrupted, claim_hardware
from lightning_interventions.strategy.devices.hardware import Hardware
from lightning_interventions.strategy.devices.nvml import nvml, read_gpu

METHODS = ("bp", "dfa", "kp", "dynamic", "fa", "sign")
# A ReLU whose input rounds to the other side of zero moves a whole update by about this much.
STEP_TOLERANCE = 1e-2
MEMORY_LIMIT = 8 * 2**30
failures: list[str] = []


def report(check: str, passed: bool, detail: str) -> None:
    print(f"{'ok  ' if passed else 'FAIL'}  {check:32}{detail}", flush=True)
    if not passed:
        failures.append(check)


def run(course: Course, folder: Path, *overrides: str, **hooks: Any) -> dict[str, Any]:
    config = course.config("diagnostics.alignment_images=128", *overrides).replace(out=str(folder))
    with redirect_stderr(StringIO()) as said:
        record = train(config, [LambdaCallback(**hooks)])
    for line in said.getvalue().splitlines():
        if "failed" in line:
            report("the tuned path starts", False, line)
    return record


def check_uuid(hardware: Hardware) -> None:
    (gpu,) = hardware.gpus
    with nvml():
        physical = read_gpu(gpu.index).uuid
    in_use = f"GPU-{torch.cuda.get_device_properties(torch.zeros(1, device='cuda').device).uuid}"
    report("UUID", in_use == physical == gpu.uuid, f"CUDA uses {in_use}; GPU {gpu.index} is {physical}")


def check_step(course: Course, scratch: Path, *choices: str) -> None:
    def update(execution: str) -> torch.Tensor:
        weights = []

        def note(_: Any, model: Any, *__: Any) -> None:
            weights.append(torch.cat([p.detach().flatten().cpu() for p in model.parameters()]))

        keys = (*choices, f"execution={execution}", "epochs=1")
        run(replace(course, count=128), scratch / execution, *keys, on_train_start=note, on_train_end=note)
        return weights[1] - weights[0]

    eager = update("eager")
    error = ((update("tuned") - eager).norm() / eager.norm()).item()
    report("tuned against eager", error < STEP_TOLERANCE, f"{' '.join(choices)}: one update differs by {error:.1e}")


def check_resume(course: Course, scratch: Path, *keys: str) -> None:
    def stop(trainer: Any, *_: Any) -> None:
        if trainer.global_step == 4:
            os.kill(os.getpid(), signal.SIGTERM)

    course, overrides = replace(course, count=300), (*keys, "execution=tuned", "epochs=3")
    whole = run(course, scratch / "whole", *overrides)
    with suppress(Interrupted):
        run(course, scratch / "parts", *overrides, on_train_batch_end=stop)
    parts = run(course, scratch / "parts", *overrides)
    is_exact = len(parts["resumes"]) == 1 and parts["weights_sha256"] == whole["weights_sha256"]
    report("exact resume", is_exact, " ".join(keys))


def time_methods(course: Course) -> None:
    def alone(name: str, course: Course = course) -> Any:
        return race(course, [name], rounds=1)[name]

    plain = alone(f"plain {min(os.cpu_count() or 1, 8)}")
    print(f"      plain recipe: {course.count / plain.seconds:.0f} images/s at depth {course.depth}")
    for method in METHODS:
        ours = alone(f"{method} execution=tuned")
        print(f"      {method}: {course.count / ours.seconds:.0f} images/s, {ours.speed_over(plain):.2f}x", flush=True)
    if course.device == "cuda":
        peak = alone("dynamic execution=tuned", replace(course, depth=56, count=300)).peak_memory
        report("memory at depth 56", peak < MEMORY_LIMIT, f"{peak / 2**30:.2f} GiB reserved by dynamic")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hardware", choices=["auto", "cpu"], default="auto")
    parser.add_argument("--count", type=int, default=6400, help="images in a timed epoch")
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    hardware = claim_hardware(arguments.hardware)
    if not hardware.gpus and arguments.hardware != "cpu":
        raise InterventionError("No CUDA device is visible; add --hardware cpu to rehearse without one.")
    print(f"{hardware}, torch {torch.__version__}", flush=True)
    if hardware.gpus:
        check_uuid(hardware)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        images = write_noise_images(scratch / "images", max(arguments.count, 300))
        course = Course(images, arguments.count, 20, hardware.device.type)
        for method in METHODS:
            check_step(replace(course, depth=8), scratch / method, f"method={method}")
        check_step(replace(course, depth=8), scratch / "noise", "method=kp", "callbacks=noise")
        for index, keys in enumerate([("method=dynamic", "callbacks=rigl"), ("method=dfa", "callbacks=noise")]):
            check_resume(replace(course, depth=8), scratch / f"resume{index}", *keys)
        time_methods(course)
    sys.exit(bool(failures))


if __name__ == "__main__":
    try:
        main()
    except InterventionError as error:
        sys.exit(f"error: {error}")
