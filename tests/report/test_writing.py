import csv
import io
from html import escape

from lightning_interventions.report.blocks import Figure, Page, Table, Text
from lightning_interventions.report.drawing import literal, new_figure, style
from lightning_interventions.report.html import render

NAMES = ["<script>x</script>", "=1+1", "@a", r"_$\frac$", "写真"]


def test_names_stay_text_in_the_page_the_table_and_the_figure():
    with style():
        figure, (axes,) = new_figure()
        for name in NAMES:
            axes.plot([0, 1], label=literal(name))
        axes.legend()
        table = Table("names", ("name", "value"), [(name, -0.5) for name in NAMES])
        files = render(Page(NAMES[0], [Text(NAMES[0]), table, Figure("f", figure, NAMES[0])]))
    page = files["report.html"].decode()
    assert "<script" not in page and all(escape(name) in page for name in NAMES)
    assert all(escape(name) in files["figures/f.svg"].decode() for name in NAMES)
    _, *rows = csv.reader(io.StringIO(files["tables/names.csv"].decode("utf-8-sig")))
    assert rows == [[f"'{name}" if name[0] in "=@" else name, "-0.5"] for name in NAMES]
