"""Runs the GPU tests, times training beside the plain recipe, and writes all that it finds to one JSON file.

It goes on past a failure, stops within its time limit, and exits with 1 if anything failed or was left undone.
`--hardware cpu` rehearses it, with the tests on their stand-in GPU and short timings on the CPU.
"""

import argparse
import gc
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from epoch_race import Course, time_here, write_noise_images

from lightning_interventions.errors import InterventionError
from lightning_interventions.execution.path import TENSOR_CORE_CAPABILITY, TRITON_CAPABILITY
from lightning_interventions.experiments.common.provenance import source_revision, versions
from lightning_interventions.files import atomic_write
from lightning_interventions.strategy import claim_hardware
from lightning_interventions.strategy.devices.torch_build import driver_version

ROOT = Path(__file__).absolute().parent.parent
CORES = len(os.sched_getaffinity(0))
TESTS_FRACTION = 0.45
"""Of the time limit. The timings get whatever the tests leave."""
TIMED_EPOCHS = 2
FP32, BF16 = "32", "bf16-mixed"
SPEED_TARGETS = {FP32: 4.0, BF16: 8.0}
MAX_DYNAMIC_OVER_KP = 1.3
MAX_GIB = 8.0


class Case(NamedTuple):
    precision: str
    depth: int
    method: str

    def contender(self) -> str:
        if self.method == "plain":
            return f"plain {min(CORES, 8)} {self.precision}"
        return f"{self.method} execution=tuned precision={self.precision}"


def run_tests(selection: list[str], workers: int, seconds: float, scratch: Path) -> dict[str, Any]:
    """xdist replaces a worker that crashes."""
    (lines := scratch / "tests.jsonl").touch()
    options = ["-q", "--tb=short", "--disable-warnings", "-p", "outcome_lines", f"-n{workers}", "--dist=worksteal"]
    paths = filter(None, [str(ROOT / "scripts"), os.environ.get("PYTHONPATH")])
    variables = os.environ | {"OUTCOME_LINES": str(lines), "PYTHONPATH": os.pathsep.join(paths)}
    with (log := scratch / "tests.log").open("w") as output:
        command = [sys.executable, "-m", "pytest", *selection, *options]
        process = subprocess.Popen(command, cwd=ROOT, env=variables, stdout=output, stderr=output)
        with suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        if is_late := process.poll() is None:
            kill_tree(process.pid)
            process.wait()
    outcomes = [json.loads(line) for line in lines.read_text().split("\n")[:-1]]
    counts = Counter(outcome for _, outcome, _ in outcomes)
    failures = {name.partition("::")[2]: text for name, outcome, text in outcomes if outcome == "failed"}
    is_ok = process.returncode == 0 and counts["passed"] > 0
    status = "ok" if is_ok else "out of time" if is_late and not failures else "failed"
    return {"status": status, "counts": counts, "failures": failures, "output": log.read_text()[-2000:]}


def kill_tree(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def time_cases(course: Course, cases: list[Case], deadline: float) -> Iterator[tuple[Case, dict[str, Any]]]:
    """One worker times case after case. After an error a new one takes over, since CUDA's errors are lasting."""
    spawn, waiting = multiprocessing.get_context("spawn"), list(cases)
    while waiting and time.monotonic() < deadline:
        ours, theirs = spawn.Pipe(duplex=False)
        worker = spawn.Process(target=_time_in_turn, args=(course, waiting, theirs))
        worker.start()
        theirs.close()
        try:
            result = {"status": "ok"}
            while waiting and result["status"] == "ok" and ours.poll(max(deadline - time.monotonic(), 0)):
                try:
                    result = ours.recv()
                except EOFError:
                    result = {"status": "failed", "error": "Its process died."}
                yield waiting.pop(0), result
        finally:
            kill_tree(worker.pid)
            worker.join()
    yield from ((case, {"status": "out of time"}) for case in waiting)


def _time_in_turn(course: Course, cases: list[Case], pipe: Any) -> None:
    multiprocessing.set_start_method("fork", force=True)  # for the plain recipe's loader, as in a user's script
    for case in cases:
        gc.collect()
        if course.device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        try:
            result = time_here(replace(course, depth=case.depth), case.contender(), TIMED_EPOCHS)
        except Exception as error:
            return pipe.send({"status": "failed", "error": str(error)})
        speed, gib = course.count / result.seconds, result.peak_memory / 2**30
        pipe.send({"status": "ok", "images_per_second": speed, "epoch_seconds": result.epochs, "reserved_gib": gib})


def comparisons(timings: dict[Case, dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Those whose timings are there, each with its target if it has one."""
    speeds = {case: found["images_per_second"] for case, found in timings.items() if found["status"] == "ok"}
    for case, speed in speeds.items():
        name = f"ResNet-{case.depth} {case.method} at precision {case.precision}"
        if case.method in ("bp", "kp"):
            for precision in dict.fromkeys([FP32, case.precision]):
                if plain := speeds.get(Case(precision, case.depth, "plain")):
                    target = {"at_least": SPEED_TARGETS[case.precision]} if precision == FP32 else {}
                    yield {"what": f"{name}: speed over plain at {precision}", "value": speed / plain} | target
        if case.method == "dynamic" and (kp := speeds.get(case._replace(method="kp"))):
            yield {"what": f"{name}: time over kp's", "value": kp / speed, "at_most": MAX_DYNAMIC_OVER_KP}
        if case == (FP32, 56, "dynamic") and (gib := timings[case]["reserved_gib"]):
            yield {"what": f"{name}: GiB reserved", "value": gib, "at_most": MAX_GIB}


def judged(row: dict[str, Any], on_gpu: bool) -> dict[str, Any]:
    """The targets are a GPU's, so a rehearsal neither meets nor misses them."""
    if not on_gpu or not row.keys() & {"at_least", "at_most"}:
        return row
    return row | {"met": row.get("at_least", 0) <= row["value"] <= row.get("at_most", float("inf"))}


def check(arguments: argparse.Namespace, scratch: Path) -> bool:
    started = time.monotonic() - (time.time() - psutil.Process().create_time())
    hardware = claim_hardware(arguments.hardware)
    if not hardware.gpus and arguments.hardware != "cpu":
        raise InterventionError("No CUDA device is visible; add --hardware cpu to rehearse without one.")
    if not (on_gpu := bool(hardware.gpus)):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    capability = torch.cuda.get_device_capability() if on_gpu else None
    # Long enough that an epoch's checkpoint does not dominate, and short enough for a GTX 1080.
    count = arguments.count or (32 if not capability else 25_600 if capability >= TRITON_CAPABILITY else 5_120)
    results: dict[str, Any] = {
        "format_version": 1,
        "status": "unfinished",
        "rehearsal": not on_gpu,
        "hardware": hardware.record() | {"capability": capability, "driver": driver_version(), "cores": CORES},
        "versions": versions(),
        "source": source_revision([]),
        "images_per_epoch": count,
    }

    def store(**found: Any) -> None:
        results.update(found, seconds=time.monotonic() - started)
        with atomic_write(arguments.out) as file:
            file.write(json.dumps(results, indent=1).encode())

    store()
    print(f"{hardware}, torch {torch.__version__}{'' if on_gpu else '; a rehearsal'}", flush=True)
    precisions = [FP32, BF16] if not capability or capability >= TENSOR_CORE_CAPABILITY[BF16] else [FP32]
    course = Course(write_noise_images(scratch / "images", count), count, 0, hardware.device.type)
    selection, seconds = "gpu and not slow" if on_gpu else "not gpu and not slow", TESTS_FRACTION * arguments.seconds
    with ThreadPoolExecutor(1) as meanwhile:
        # All depths and rules share their kernels, so these short runs fill the compiler's cache for the timings.
        short = [Case(precision, 14, "dynamic") for precision in precisions if arguments.workers > 1]
        meanwhile.submit(list, time_cases(replace(course, count=min(count, 128)), short, time.monotonic() + seconds))
        store(tests=(tests := run_tests(["tests/gpu", "-m", selection], arguments.workers, seconds, scratch)))
    print(f"{tests['status']:12} tests: {dict(tests['counts'])}", *tests["failures"], sep="\n  ", flush=True)

    methods = ("plain", "bp", "kp", "dynamic")
    cases = [Case(precision, depth, method) for precision in precisions for depth in (20, 56) for method in methods]
    timings: dict[Case, dict[str, Any]] = {}
    for case, found in time_cases(course, cases, started + arguments.seconds):
        timings[case] = found
        speed = f": {found['images_per_second']:,.0f} images/s" if found["status"] == "ok" else ""
        print(
            f"{found['status']:12} ResNet-{case.depth} {case.method} at precision {case.precision}{speed}", flush=True
        )
        rows = [judged(row, on_gpu) for row in comparisons(timings)]
        store(timings=[case._asdict() | found for case, found in timings.items()], comparisons=rows)
    for row in results["comparisons"]:
        verdict = {True: "met", False: "missed", None: ""}[row.get("met")]
        print(f"{verdict:12} {row['what']}: {row['value']:.2f}")
    is_ok = all(found["status"] == "ok" for found in [tests, *timings.values()])
    store(status="ok" if is_ok else "failed")
    print(f"{results['status']} in {results['seconds']:.0f} s; the results are in {arguments.out}")
    return is_ok


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hardware", choices=["auto", "any", "cpu"], default="auto")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--seconds", type=float, default=460, help="the time limit")
    parser.add_argument("--count", type=int, help="images in a timed epoch")
    parser.add_argument("--workers", type=int, default=min(CORES, 4), help="test processes, which share the GPU")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            sys.exit(not check(parser.parse_args(), Path(scratch)))
    except InterventionError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
