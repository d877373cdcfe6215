"""Times epochs of each learning rule beside the plain recipe and BioTorch."""

import os
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from epoch_race import Course, Result, race, write_noise_images
from timing import Row

from lightning_interventions.strategy import claim_hardware

METHODS = ("bp", "kp", "dynamic", "dfa")


def training_rows(course: Course, rounds: int) -> list[Row]:
    # The plain recipe gets the better of its two usual settings.
    plains = ["plain 0", f"plain {min(os.cpu_count() or 1, 8)}"]
    names = [*plains, *(f"{method} execution=tuned" for method in METHODS), "biotorch"]
    heats = [names] if course.device == "cpu" else [[name] for name in names]  # they would not all fit on one GPU
    results = {name: result for heat in heats for name, result in race(course, heat, rounds).items()}
    plain = min((results[name] for name in plains), key=lambda result: result.seconds)
    ours = {method: results[f"{method} execution=tuned"] for method in METHODS}

    def speed_of(result: Result) -> str:
        return f"{course.count / result.seconds:.0f} images/s"

    def row(method: str, peer_name: str, peer: Result) -> Row:
        speed = ours[method].speed_over(peer)
        ratio = f"{1 / speed:.2f}x the time" if peer_name == "our kp" else f"{speed:.2f}x"
        return f"ResNet-{course.depth} {method}", speed_of(ours[method]), f"{peer_name}: {speed_of(peer)}", ratio

    rows = [row(method, "plain recipe", plain) for method in ("bp", "kp")]
    rows += [row("dfa", "BioTorch's bare step", results["biotorch"]), row("dynamic", "our kp", ours["kp"])]
    save, epoch = statistics.median(ours["dynamic"].saves), ours["dynamic"].seconds
    case = f"ResNet-{course.depth} dynamic, checkpoint"
    return [*rows, (case, f"{save * 1e3:.0f} ms", f"its epoch: {epoch:.1f} s", f"{save / epoch:.2%}")]


def rows(images: Path | None, count: int, depths: Sequence[int], rounds: int) -> Iterator[Row]:
    device = claim_hardware("auto").device.type
    with tempfile.TemporaryDirectory() as scratch:
        images = images or write_noise_images(Path(scratch), count)
        for depth in depths:
            yield from training_rows(Course(images, count, depth, device), rounds)
