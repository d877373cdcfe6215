import json

import pytest
from run_support import TINY

from lightning_interventions.cli import main

SHORT = [*TINY, "epochs=2"]


def test_a_real_exploratory_panel_is_labelled_everywhere(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    grid = ["method=bp,dynamic", "seed=1,2", "exploratory=true", "hydra/launcher=basic", "out=a <b>"]
    main(["panel", *SHORT, *grid])
    said, folder = capsys.readouterr(), tmp_path / "a <b>"
    assert said.err.index("Estimate  about") < said.err.index("started") and "EXPLORATORY" in said.out
    result = json.loads((folder / "gate.json").read_text())
    assert (result["kind"], result["verdict"], result["records"], result["faults"]) == ("exploratory", "fail", 4, [])
    holding = {clause["name"] for clause in result["clauses"] if clause["state"] == "holds"}
    assert holding >= {"instruction_error", "leakage", "predictor_examples", "neutral_observations"}
    page = (folder / "report.html").read_text()
    assert "EXPLORATORY" in page and "<b>" not in page
    assert all("Exploratory panel" in figure.read_text() for figure in folder.glob("figures/*.svg"))
    assert len(list(folder.glob("figures/*.pdf"))) == 4

    with pytest.raises(SystemExit):
        main(["panel", *SHORT, *grid, "lr=0.5"])
    assert "holds another panel" in capsys.readouterr().err

    next(folder.glob("cells/*bp*seed1*/record.json")).unlink()
    main(["report", str(folder)])
    assert "INCOMPLETE (3 of 4" in (folder / "report.html").read_text()
