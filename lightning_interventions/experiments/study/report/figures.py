"""The study's figures. A family has the same colour and marker in each."""

from statistics import fmean
from typing import Any

from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter

from lightning_interventions.experiments.study.results import BASELINE, FAMILIES, OUTCOMES, value
from lightning_interventions.report.blocks import Figure
from lightning_interventions.report.drawing import new_figure, series

from .stored_study import Setting, Study

_LIMITS = (0, 1.03)


def _look(family: str) -> dict[str, Any]:
    return series(6 if family == BASELINE else FAMILIES.index(family))


def _spread(study: Study) -> str:
    return f" Points are means of {len(study.seeds)} seeds, and bars their range." * (len(study.seeds) > 1)


def _legend(figure: Any) -> None:
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2 + len(figure.axes))


def _points(axes: Any, setting: Setting, paths: dict[Any, str], **options: Any) -> None:
    values = [setting.values(path) for path in paths.values()]
    means = list(map(fmean, values))
    spread = [[abs(end(own) - mean) for own, mean in zip(values, means, strict=True)] for end in (min, max)]
    axes.errorbar(list(paths), means, spread, elinewidth=0.8, **_look(setting.family), **options)


def _hidden_noise(study: Study) -> dict[float, str]:
    """Where the accuracy at each sigma is stored, with no noise on the input."""
    stress = study.config["stress"]
    paths = {0.0: "acute.standard"} | {sigma: f"profile.{i}.accuracy" for i, sigma in enumerate(stress["profile"])}
    paths |= {stress[name]["sigma"]: f"acute.{name}" for name in ("combined", "extreme") if not stress[name]["xi"]}
    return dict(sorted(paths.items()))


def stress_figure(study: Study) -> Figure:
    figure, (axes,) = new_figure()
    for setting in study.leaders:
        _points(axes, setting, _hidden_noise(study), label=setting.label)
    axes.set(xlabel="noise after each activation (sigma)", ylabel="accuracy", ylim=_LIMITS)
    axes.legend(loc="lower left", ncols=2, fontsize="small")
    return Figure(
        "stress", figure, f"The baseline, and each family's best setting under combined stress.{_spread(study)}"
    )


def displacement_figure(study: Study) -> Figure:
    figure, panels = new_figure(2, sharex=True, sharey=True)
    records, tolerance = study.results["candidates"], study.config["tolerance"]
    shared = [tuple(span) for entry in study.results["shared_targets"] for span in entry["ranges"] if span[0]]
    for axes, outcome in zip(panels, ("acute.combined", "acute.extreme"), strict=True):
        axes.set(xscale="log", ylim=_LIMITS, title=OUTCOMES[outcome], facecolor="#ececec")
        axes.set_xlabel(study.config["match_on"].replace("_", " "))
        for low, high in shared:
            axes.axvspan(low, high, color="white", linewidth=0.5, zorder=0)
        for row, family in enumerate(study.families):
            own = [each for each in records if each["family"] == family and study.displacement(each) > 0]
            moved, look = list(map(study.displacement, own)), _look(family)
            axes.plot(moved, [value(each, outcome) for each in own], linestyle="", alpha=0.8, label=family, **look)
            reached = [(d / (1 + tolerance), d / (1 - tolerance) - d / (1 + tolerance)) for d in moved]
            axes.broken_barh(reached, (0.015 + 0.03 * row, 0.022), color=look["color"], linewidth=0)
        axes.axhline(study.leaders[0].mean(outcome), color=_look(BASELINE)["color"], linestyle=":", label=BASELINE)
        for target in study.targets if study.config["target"] is not None else ():
            axes.plot([target], [_LIMITS[1]], "v", color="black", clip_on=False)
        for set_formatter in (axes.xaxis.set_major_formatter, axes.xaxis.set_minor_formatter):
            set_formatter(_Decimals(minor_thresholds=(2, 0.4)))
    panels[0].set_ylabel("accuracy")
    _legend(figure)
    caption = (
        "Every candidate of every seed. The bars along the axis show the targets that each family can match. "
        + ("Grey is unmatched; white, matched in some seed." if shared else "All is grey: every target is unmatched.")
        + " A triangle marks a declared target." * (study.config["target"] is not None)
    )
    return Figure("displacement", figure, caption)


def challenge_figure(study: Study) -> Figure:
    figure, (axes,) = new_figure()
    for row, setting in enumerate(study.leaders):
        before, after, look = setting.mean("acute.combined"), setting.mean("challenged.combined"), _look(setting.family)
        axes.barh([row - 0.19], [before], 0.36, color=look["color"], alpha=0.45)
        axes.barh([row + 0.19], [after], 0.36, color=look["color"])
        for offset, when, accuracy in ((-0.19, "before", before), (0.19, "after", after)):
            axes.annotate(f" {accuracy:.3f} {when}", (accuracy, row + offset), va="center", fontsize="small")
    axes.set_yticks(range(len(study.leaders)), [setting.label.replace(" ", "\n") for setting in study.leaders])
    axes.set(xlabel="accuracy under combined stress", xlim=(0, 1.2), xticks=[0, 0.25, 0.5, 0.75, 1])
    axes.invert_yaxis()
    caption = f"Before and after {100 * study.config['challenge']:g}% of the active weights are removed."
    return Figure("challenge", figure, caption + " Means over the seeds." * (len(study.seeds) > 1))


def certificate_figure(study: Study, settings: list[Setting]) -> Figure:
    figure, (axes,) = new_figure()
    paths = {sigma: f"certificate.at.{i}.measured" for i, sigma in enumerate(study.config["certificate"]["sigmas"])}
    paths = dict(sorted((sigma, path) for sigma, path in (paths | _hidden_noise(study)).items() if sigma))
    for setting in settings:
        first, look = Setting(setting.records[:1]), _look(setting.family)
        _points(axes, first, paths, linestyle="", label=setting.family)
        certificate = first.records[0]["certificate"]
        curve, reach = certificate["curve"], certificate["reach"]
        steps = [(sigma, part) for sigma, part in zip(curve["sharp_reach"], curve["share"], strict=True) if sigma]
        scales = {"-": 1.0} | ({"--": reach["published"] / reach["sharp"]} if reach["sharp"] else {})
        for style, scale in scales.items() if steps else ():
            sigmas, fractions = zip(*steps[::-1], strict=True)
            levels = [*map(study.certified, fractions), 0]
            edges = [sigmas[0] * scale / 3, *(sigma * scale for sigma in sigmas)]
            axes.step(edges, levels, where="post", color=look["color"], linestyle=style, linewidth=1.1)
    axes.set(xscale="log", xlabel="noise after each activation (sigma)", ylabel="accuracy", ylim=_LIMITS)
    kinds: Any = {"published certificate": ("--", ""), "sharp certificate": ("-", ""), "measured": ("", "o")}
    handles = [Line2D([], [], color="black", linestyle=s, marker=m, label=name) for name, (s, m) in kinds.items()]
    figure.legend(
        handles=[*axes.get_legend_handles_labels()[0], *handles], loc="outside upper center", ncols=4, fontsize="small"
    )
    caption = f"Certified accuracy (lines) beside measured accuracy (points), for seed {study.seeds[0]}."
    return Figure("certificates", figure, caption)


class _Decimals(LogFormatter):
    """Labels the ticks that Matplotlib would, as 0.002, and leaves those that would crowd them."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) and f"{x:e}"[0] in "125" else ""
