"""The tables behind the study's verdicts: matches, searches and rankings."""

from lightning_interventions.experiments.study.results import OUTCOMES, Record
from lightning_interventions.report.blocks import Cell, Table

from .stored_study import Study


def match_table(study: Study) -> Table:
    searches = {(each["target"], each["seed"], each["family"]): each for each in study.results["searches"]}
    rows: list[list[Cell]] = []
    for match in study.results["matches"]:
        target, seed = match["target"], match["seed"]
        for family, name in match["nearest"].items():
            nearest, search = name and study.candidate(seed, name), searches.get((target, seed, family))
            moved = nearest and study.displacement(nearest)
            found = [nearest["label"], moved, moved / target - 1 if target else 0] if nearest else [family, None, None]
            spent = [len(search["trials"]), search["cost"]["steps"]] if search else [0, 0]
            rows.append([target, seed, *found, "no" if family in match["missing"] else "yes", *spent, match["status"]])
    header = [
        "target",
        "seed",
        "nearest candidate",
        "displacement",
        "off by",
        "within",
        "trials",
        "search steps",
        "verdict",
    ]
    caption = "A search sees displacements and no accuracy. A candidate that serves two targets is still one result."
    return Table("matches", header, rows, [".3g", "", "", ".4g", "+.1%", "", "", ",", ""], caption)


def ranking_table(study: Study) -> Table:
    rows: list[list[Cell]] = []
    for each in sorted(study.results["rankings"], key=lambda each: each["target"] is None):
        labels = [study.candidate(each["seed"], name)["label"] for name in each["candidates"]]
        sides = sorted(zip(labels, each["accuracies"], strict=True), key=lambda side: -side[1])
        numbers = [abs(each["difference"]), each["allowance"]]
        rows.append([*_context(each), each["seed"], *sides[0], *sides[1], *numbers, each["verdict"]])
    header = [
        "displacement",
        "under",
        "seed",
        "first",
        "accuracy",
        "second",
        "accuracy",
        "difference",
        "needed",
        "verdict",
    ]
    caption = (
        "A ranking is certified if the difference exceeds what is needed: the two radii"
        + ", and at a target the declared calibration." * (study.config["calibration"]["slope"] is not None)
        + ". It ranks these two checkpoints, not their families." * (study.config["calibration"]["slope"] is None)
        + " At unequal budgets each family is represented by its best listed setting."
    )
    return Table("rankings", header, rows, ["", "", "", "", ".3f", "", ".3f", ".3f", ".3f", ""], caption)


def seeds_table(study: Study) -> Table:
    rows = [
        [*_context(each), " minus ".join(each["families"]), each["mean"], each["lower"], each["upper"], each["verdict"]]
        for each in sorted(study.results["across_seeds"], key=lambda each: each["target"] is None)
    ]
    caption = (
        f"Paired Student-t bounds over {len(study.seeds)} seeds, which hold together with "
        f"{100 * (1 - study.config['delta']):g}% confidence if the differences are normal. These speak of the training "
        "procedure" + ", on this one held-out sample" * (study.config["data"]["name"] != "gaussians") + ". At a "
        "target they need a match in every seed."
    )
    header = ["displacement", "under", "difference", "mean", "lower", "upper", "verdict"]
    return Table("across_seeds", header, rows, ["", "", "", "+.3f", "+.3f", "+.3f", ""], caption)


def _context(comparison: Record) -> list[Cell]:
    outcome = OUTCOMES[comparison["outcome"]].replace("combined stress after the ", "").removesuffix(" stress")
    return ["unequal" if comparison["target"] is None else f"{comparison['target']:.3g}", outcome]
