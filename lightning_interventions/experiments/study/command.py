"""`interventions study`."""

from lightning_interventions.experiments.common.command import Command

from .config import StudyConfig
from .results import BASELINE, FAMILIES, MANIFEST, RESULTS


def _run(config: StudyConfig) -> None:
    from .report.summary import summary
    from .run import study
    from .tasks import configured_task

    print(summary(study(config, configured_task(config)), config.study_folder()))


_CANDIDATE_FILES = (
    f"candidates/seed-*/{family}-{'[0-9a-f]' * 8}*.{kind}"
    for family in (BASELINE, *FAMILIES)
    for kind in ("ckpt", "json")
)
COMMAND = Command(
    "study",
    "compare regrowth, noise and modulation under declared budgets",
    StudyConfig,
    _run,
    page=f"{__package__}.report.page",
    marker=MANIFEST,
    files=(RESULTS.name, *_CANDIDATE_FILES),
    results=RESULTS.name,
)
