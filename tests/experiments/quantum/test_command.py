import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from run_support import ROOT

from lightning_interventions.cli import main
from lightning_interventions.experiments.common import provenance
from quantum_ext import Network, TransportTask, diamond_distance, with_sink

ALONE = "study.families=[]"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    main(["quantum", "out=here", *arguments])
    return json.loads(Path("here/quantum.json").read_bytes())


def test_the_default_runs_without_torch_and_claims_nothing():
    script = (
        "import sys; from lightning_interventions.cli import main; main(['quantum']); print('torch' in sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    (folder,) = Path("runs").iterdir()
    assert printed.splitlines()[-1] == "False"
    everything = (printed + (folder / "report.html").read_text() + (folder / "quantum.json").read_text()).lower()
    assert not [word for word in ("advantage", "classical", "neural") if word in everything]
    study = json.loads((folder / "quantum.json").read_bytes())["study"]
    pruned, *candidates = study["candidates"]
    assert {each["family"] for each in candidates} == {"regrowth", "noise", "modulation"}
    for each in candidates:
        exact, generator, component = each["budget"].values()
        assert abs(each["success"] - pruned["success"]) <= exact <= generator <= component
        assert each["family"] != "noise" or each["noisy"] >= pruned["noisy"]


@pytest.mark.parametrize(("task", "success", "shots"), [("phase", 0.803265330, 440), ("conversion", 0.846939931, 287)])
def test_the_tasks_default_to_their_reference_cases(task, success, shots):
    stored = run(f"task={task}", ALONE)
    assert (stored["task"]["success"], stored["task"]["closed_form"]) == pytest.approx((success, success), abs=1e-9)
    assert stored["calibration"]["bound"] == pytest.approx(0.102946941) and stored["calibration"]["rejects"]
    assert stored["calibration"]["shots_needed"] == shots


def test_a_study_of_the_rates_in_a_file_whose_names_stay_text():
    Path("my net, é.csv").write_text("source,target,coupling,rate\n<b>,=1+1,1,0.1\n=1+1,end,0.5,0.4\n")
    keys = ["network.file=my net, é.csv", "network.dephasing=0.3", "study.kind=rates", "study.prune=2", "source=end"]
    stored = run(*keys, "target='<b>'", "sink_rate=2", "study.families=[regrowth]")
    whole = Network([[0, 1, 0], [1, 0, 0.5], [0, 0.5, 0]], [[0, 0, 0], [0.1, 0, 0], [0, 0.4, 0]], 0.3)
    intact, pruned = with_sink(whole, 0, 2), with_sink(whole.replace(rates=None), 0, 2)
    found = stored["study"]["candidates"]
    assert found[0]["edges"] == [["<b>", "=1+1"], ["=1+1", "end"]]
    assert found[0]["success"] == pytest.approx(TransportTask(3, 2).success(pruned))
    assert found[0]["budget"]["exact"] == pytest.approx(diamond_distance(intact, pruned, 3))
    assert found[-1]["success"] == pytest.approx(TransportTask(3, 2).success(intact))
    assert "<b>" not in Path("here/report.html").read_text()


def test_a_network_past_the_exact_limit_gets_bounds():
    stored = run("network.shape=ring", "study.exact_up_to=4", "study.families=[modulation]", "time=1")
    budgets = {each["setting"]: each["budget"] for each in stored["study"]["candidates"]}
    assert budgets["dephasing 0.1"] == {"exact": None, "generator": None, "component": pytest.approx(0.1)}
    assert budgets["link 0.1"]["generator"] == pytest.approx(0.1)


def test_a_sweep_gives_each_run_a_folder(capsys):
    main(["quantum", "-m", "task=conversion", "network.dephasing=2,3", ALONE])
    found = sorted(
        json.loads(file.read_bytes())["calibration"]["contrast"] for file in Path().glob("runs/*/quantum.json")
    )
    assert found == pytest.approx([0.136304469, 0.183939721])
    assert "2 finished" in capsys.readouterr().out


def test_results_are_kept_when_the_file_changes(capsys):
    Path("a.csv").write_text("source,target\n0,1\n")
    first = run("network.file=a.csv", ALONE)
    Path("b.csv").write_text("from;to;weight\n0;1;1,0\n")
    assert run("network.file=b.csv", ALONE) == first
    Path("a.csv").write_text("source,target\n0,1\n1,2\n")
    with pytest.raises(SystemExit):
        run("network.file=a.csv", ALONE)
    assert "network.sha256 was" in capsys.readouterr().err
    assert json.loads(Path("here/quantum.json").read_bytes()) == first
    assert len(run("network.file=a.csv", ALONE, "fresh=true")["network"]["nodes"]) == 3
    assert json.loads(Path("here/set-aside-1/quantum.json").read_bytes()) == first


@pytest.mark.parametrize(
    ("arguments", "sentence"),
    [
        (["task=walk"], "task must be one of transport, phase, conversion"),
        (["network.rate=-1"], "network.rate must be a number of at least 0"),
        (["time=nan"], "time must be a number above 0"),
        (["network.file=none.csv"], "Cannot read none.csv"),
        (["network.file=a.csv", "network.size=4"], "network.size is for a built-in network"),
        (["network=3"], "network must be"),
        (["source=9"], "There is no node '9'"),
        (["task=phase", "source=1"], "needs two"),
        (["study.prune=99"], "the network has 8 couplings"),
        (["study.regrow=[3]"], "only 2 edges are pruned"),
        (["study.modulation.strengths=[-1]"], "may be negative only"),
    ],
)
def test_bad_input_gets_one_sentence_and_no_folder(capsys, arguments, sentence):
    with pytest.raises(SystemExit) as stop:
        main(["quantum", *arguments])
    (printed,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2 and sentence in printed and not list(Path().iterdir())


def error_of(capsys, *arguments):
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        main(list(arguments))
    assert stop.value.code == 2
    return capsys.readouterr().err


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_stored_results_open_and_are_kept(version):
    folder = Path(shutil.copytree(ROOT / "tests/stored" / version / "quantum", "here"))
    before = (folder / "quantum.json").read_bytes()
    main(["report", "here"])
    page = (folder / "report.html").read_text()
    assert all(text in page for text in ("success 0.846940", "287 shots", "regrowth", "link +0.1"))
    run("task=conversion", "points=5", "resume=true")
    assert (folder / "quantum.json").read_bytes() == before


@pytest.mark.parametrize(
    ("version", "damage", "sentence"),
    [
        ("v2", lambda text: text.replace('"success": 0.84', '"success": 0.99'), "was edited or damaged"),
        ("v2", lambda text: text.replace('"format_version": 2', '"format_version": 1'), "was edited or damaged"),
        ("v2", lambda text: text.replace('"format_version": 2', '"format_version": 3'), "has format 3"),
        ("v2", lambda text: text[:500], "is damaged"),
        ("v1", lambda text: text.replace('"conversion"', '"walk"'), "is damaged"),
        ("v1", lambda text: text.replace('"exact"', '"generator"'), "is damaged"),
        ("v1", lambda text: '{"my": "notes"}', "is not ours"),
        ("v1", lambda text: "[" * 100_000, "nested too deeply"),
    ],
)
def test_a_damaged_or_foreign_file_is_named_and_left(capsys, version, damage, sentence):
    Path("here").mkdir()
    text = damage((ROOT / f"tests/stored/{version}/quantum/quantum.json").read_text())
    Path("here/quantum.json").write_text(text)
    assert sentence in error_of(capsys, "quantum", "out=here", "task=conversion", "points=5", "resume=true")
    assert sentence in error_of(capsys, "report", "here")
    assert Path("here/quantum.json").read_text() == text


def test_results_of_other_source_code_are_kept_only_when_asked(capsys, monkeypatch):
    first = run(ALONE)
    monkeypatch.setattr(provenance, "source_revision", lambda **_: {"sha256": "other"})
    assert "source code has changed" in error_of(capsys, "quantum", "out=here", ALONE)
    assert run(ALONE, "resume=true") == first
    assert run(ALONE, "fresh=true")["source"] == {"sha256": "other"}


@pytest.mark.parametrize("name", ["report.html", "figures/success.pdf", "tables/curve.csv"])
def test_a_users_file_is_not_replaced(capsys, name):
    Path("here", name).parent.mkdir(parents=True)
    Path("here", name).write_text("mine")
    for fresh in ("false", "true"):
        assert name in error_of(capsys, "quantum", "out=here", ALONE, f"fresh={fresh}")
        assert Path("here", name).read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "sentence"),
    [
        (["network.size=8192"], "A study of 8,192 nodes needs"),
        (["network.size=700"], "A study of 700 nodes needs"),
        (["network.size=3000", ALONE], "A task on 3,000 nodes needs"),
        (["network.size=1500", "points=100000", ALONE], "fewer nodes or points"),
        (["network.file=long.csv"], "A network of 6,001 nodes needs"),
    ],
)
def test_a_job_too_large_for_memory_is_refused_at_once(capsys, monkeypatch, arguments, sentence):
    Path("long.csv").write_text("source,target\n" + "".join(f"{node},{node + 1}\n" for node in range(6000)))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**30))
    assert sentence in error_of(capsys, "quantum", *arguments) and not Path("runs").exists()


DRAINED = "source,target,coupling,rate\na,b,1,\nb,trap,,2\nb,c,0.5,\n"


@pytest.mark.parametrize("arguments", [[], ["target=trap"]])
def test_a_files_own_sink_is_read_and_none_is_added(arguments):
    Path("net.csv").write_text(DRAINED)
    task = run("network.file=net.csv", ALONE, *arguments)["task"]
    drained = with_sink(Network.from_edges([(0, 1, 1), (1, 2, 0.5)]), 1, 2)
    assert (task["target"], task["sink_rate"]) == ("trap", 0)
    assert task["success"] == pytest.approx(TransportTask(3).success(drained))


def test_a_second_sink_is_added_when_asked():
    Path("net.csv").write_text(DRAINED)
    task = run("network.file=net.csv", ALONE, "target=c", "sink_rate=1")["task"]
    twice = with_sink(with_sink(Network.from_edges([(0, 1, 1), (1, 2, 0.5)]), 1, 2), 2, 1)
    assert task["success"] == pytest.approx(TransportTask(3).success(twice))


@pytest.mark.parametrize(
    ("table", "arguments", "sentence"),
    [
        (DRAINED, ["target=b"], "already drains into 'trap'"),
        (DRAINED + "a,loss,,0.1\n", [], "already drains into 'trap', 'loss'"),
        (DRAINED.replace("trap", "Sink") + "Sink,b,,0.01\n", [], "'Sink' does not keep"),
        ("source,target,rate\n2,1,1\n1,0,1\n", [], "The source '0' is the network's sink"),
    ],
)
def test_an_unclear_sink_is_asked_about(capsys, table, arguments, sentence):
    Path("net.csv").write_text(table)
    assert sentence in error_of(capsys, "quantum", "network.file=net.csv", *arguments)
