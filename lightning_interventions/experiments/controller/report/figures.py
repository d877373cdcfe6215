"""The figure of a controller comparison."""

from statistics import fmean

from lightning_interventions.experiments.common.stored import Content
from lightning_interventions.report.blocks import Figure
from lightning_interventions.report.drawing import COLOURS, new_figure

from .contenders import LABELS, by_contender


def exact_repairs(stored: Content) -> Figure:
    figure, panels = new_figure(2, sharey=True)
    for axes, test in zip(panels, ("unseen", "larger"), strict=True):
        for place, (name, exact) in enumerate((scores := by_contender(stored, test)).items()):
            colour = COLOURS[0] if name in stored["config"]["arms"] else COLOURS[-1]
            axes.barh(place, 100 * fmean(exact), color=colour, alpha=0.35)
            axes.plot([100 * each for each in exact], [place] * len(exact), "o", color=colour, clip_on=False)
        axes.set_yticks(range(len(scores)), [LABELS[name] for name in scores])
        axes.set(xlim=(0, 100), xlabel="repaired exactly (%)", title=f"{stored['config'][f'{test}.states']} states")
    panels[0].invert_yaxis()
    return Figure("exact_repairs", figure, "Bars are means and dots are seeds. Fitted arms are blue.")
