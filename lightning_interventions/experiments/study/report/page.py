"""The page of a study."""

from pathlib import Path

from lightning_interventions.console import counted
from lightning_interventions.experiments.study.results import RESULTS
from lightning_interventions.report.blocks import Block, Heading, Page, Table, Text

from . import comparisons, figures, tables
from .stored_study import Study, listing
from .verdicts import verdicts


def page(folder: Path) -> Page:
    study = Study(RESULTS.read(folder / RESULTS.name))
    blocks: list[Block] = [
        Text(_introduction(study)),
        *verdicts(study),
        Heading("Accuracy under stress"),
        Text(_conditions(study)),
        figures.stress_figure(study),
        tables.accuracy_table(study, study.settings),
        Heading("Budgets"),
        figures.displacement_figure(study),
        tables.budget_table(study),
        tables.cost_table(study),
        Heading("Matches and rankings"),
        tables.matched_table(study),
        comparisons.match_table(study),
        comparisons.ranking_table(study),
        comparisons.seeds_table(study),
        Heading("The challenge"),
        figures.challenge_figure(study),
        tables.challenge_table(study),
        *_removal(study),
        Heading("Certificates"),
        *_certificates(study),
        Heading("Every candidate"),
        tables.candidate_table(study),
        Text(_provenance(study)),
    ]
    title = f"Intervention study: {study.results['model']} on {_data(study)}"
    return Page(title, [block for block in blocks if not isinstance(block, Table) or block.rows])


def _data(study: Study) -> str:
    data = study.config["data"]
    return {"own": "your own data", "folder": data.get("root")}.get(data["name"], data["name"])


def _introduction(study: Study) -> str:
    config, results = study.config, study.results
    count = len(results["candidates"]) + len(results["diverged"]) - len(study.seeds)
    trained = f"trained for {counted(config['epochs'], 'epoch')} on {counted(results['examples']['train'], 'example')}"
    scope = " of the chosen layers" * bool(config["include"] or config["exclude"])
    return (
        f"The network was {trained if config['epochs'] else 'taken as given'} and pruned to "
        f"{study.leaders[0].mean('sparsity.acute'):.1%} sparsity{scope}, with seed{'s' * (len(study.seeds) > 1)} "
        f"{listing(study.seeds)}. From there {counted(count, 'candidate')} branched into {listing(study.families)}."
    )


def _conditions(study: Study) -> str:
    levels = (
        f"{name} has noise {level['xi']:g} on the input and {level['sigma']:g} after each activation"
        for name in ("combined", "extreme")
        for level in [study.config["stress"][name]]
    )
    has_centres = study.config["data"]["name"] == "gaussians"
    clean = "is the class centres themselves" if has_centres else "is the same, since this task has no class centres"
    return f"Standard is the held-out data as it is, and clean {clean}; {'; '.join(levels)}."


def _removal(study: Study) -> list[Block]:
    table = tables.removal_table(study)
    return [Heading("Removing the modulation"), table] if table.rows else []


def _certificates(study: Study) -> list[Block]:
    reasons = dict.fromkeys(reason for each in study.settings for reason in each.values("certificate.refused"))
    blocks: list[Block] = [Text(f"No certificate. {reason}") for reason in reasons]
    leaders, settings = (
        [s for s in own if not s.values("certificate.refused")] for own in (study.leaders, study.settings)
    )
    if leaders:
        blocks.append(figures.certificate_figure(study, leaders))
    return [*blocks, tables.certificate_table(study, settings)]


def _provenance(study: Study) -> str:
    results = study.results
    device = ", ".join(gpu["name"] for gpu in results["hardware"]["cards"]) or results["hardware"]["processor"]
    changed = " The source code changed before the study ended." * ("resumed_with" in results)
    return (
        f"Run on {device}, with {counted(results['threads'], 'thread')} for each candidate, "
        f"torch {results['versions']['torch']} and source {results['source']['sha256'][:12]}.{changed}"
    )
