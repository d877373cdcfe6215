"""`interventions controller` at a tiny size: its folder, its reruns and its errors."""

import json
import shutil
import signal

import pytest
from repair_support import STORED, set_free_memory

from lightning_interventions.cli import main
from lightning_interventions.errors import InterventionError, NewerFormatError
from lightning_interventions.experiments.controller import run
from lightning_interventions.experiments.controller.report.page import summary
from lightning_interventions.experiments.controller.results import OUTPUT, RESULTS
from lightning_interventions.machine_repair.learned import ControllerModule
from lightning_interventions.machine_repair.learned.gates import GateResult

TINY = [
    *("controller", "seed=3", "arms=[full,unsigned]", "epochs=2", "cycles=1", "width=4", "batch_size=2"),
    *("train.count=4", "unseen.count=2", "larger.count=1", "gates.deep_faults=1", "progress_bar=false"),
    *(f"{name}.{size}" for name in ("train", "unseen", "larger") for size in ("states=8", "faults=1", "withheld=0")),
]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command and returns what it printed. The gates and the page, which are slow, have their own tests."""
    monkeypatch.setattr(run, "check_gates", lambda *_: [GateResult("Tested elsewhere", True)])
    monkeypatch.setattr(
        run, "make_cases", lambda recipe, seed, count, real=run.make_cases: real(recipe, seed, min(count, 4))
    )
    monkeypatch.setattr(type(OUTPUT), "write_report", lambda *_: "")

    def invoke(*options, status=None):
        if status is None:
            main([*TINY, *options, f"out={tmp_path}"])
        else:
            with pytest.raises(SystemExit, match=f"^{status}$"):
                main([*TINY, *options, f"out={tmp_path}"])
        return "".join(capsys.readouterr())

    return invoke


def scores(folder):
    return [each["scores"] for each in RESULTS.read(folder)["results"]]


def change_source(monkeypatch):
    monkeypatch.setattr(run, "source_revision", lambda: {"sha256": "other code"})


def test_a_rerun_keeps_the_fits_that_ended_and_refuses_other_options(command, tmp_path, monkeypatch):
    assert "departs from the protocol" in command()
    first = (tmp_path / "controller.json").read_bytes()
    monkeypatch.delattr(run, "ControllerModule")
    for _ in ("finished", "unfinished"):
        assert "width was 4 and is 8" in command("width=8", status=2)
        (tmp_path / "controller.json").unlink(missing_ok=True)
    command()
    assert (tmp_path / "controller.json").read_bytes() == first


@pytest.mark.parametrize("is_finished", [True, False])
def test_results_of_other_source_code_are_kept_only_on_request(is_finished, command, tmp_path, monkeypatch):
    command()
    if not is_finished:
        (tmp_path / "controller.json").unlink()
    change_source(monkeypatch)
    assert "source code has changed" in command(status=2)
    monkeypatch.delattr(run, "ControllerModule")
    assert ("source code changed during this run" in command("resume=true")) != is_finished
    assert len(RESULTS.read(tmp_path)["resumes"]) == (not is_finished)


def test_fresh_sets_aside_our_files_and_no_others(command, tmp_path, monkeypatch):
    (tmp_path / "fits").mkdir()
    (tmp_path / "fits" / "mine.txt").write_text("mine")
    command()
    change_source(monkeypatch)
    command("fresh=true", "arms=[full]")
    assert (tmp_path / "fits" / "mine.txt").read_text() == "mine" and not (tmp_path / "fits/unsigned-seed3").exists()
    assert len(scores(tmp_path / "set-aside-1")) == len(scores(tmp_path)) + 1


@pytest.mark.parametrize("name", ["controller.json", "report.html", "fits/start.json", "fits/full-seed3/last.ckpt"])
def test_a_users_file_in_the_place_of_ours_is_left_alone(name, command, tmp_path):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    for options in ((), ("fresh=true",)):
        assert name.removesuffix("/last.ckpt") in command(*options, status=2)
    assert (tmp_path / name).read_text() == "mine"


def test_a_damaged_or_misplaced_fit_is_never_used(command, tmp_path):
    command()
    (tmp_path / "controller.json").unlink()
    result, other = (tmp_path / f"fits/{arm}-seed3/result.json" for arm in ("full", "unsigned"))
    for text, complaint in [
        (result.read_text().replace('"broken": ', '"broken": 1', 1).replace(": 10.", ": 1."), "does not match"),
        ("[" * 100_000, "nested too deeply"),
        (other.read_text(), "another fit's result"),
    ]:
        result.write_text(text)
        assert complaint in command(status=2)
    result.unlink()
    checkpoint = result.with_name("last.ckpt")
    checkpoint.write_bytes(checkpoint.read_bytes()[:-200])
    assert "last.ckpt" in command(status=2)


def test_sigterm_in_a_fit_exits_with_143_and_the_rerun_ends_as_an_unbroken_run(command, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ControllerModule, "on_train_batch_end", lambda *_: signal.raise_signal(signal.SIGTERM))
        command(status=143)
    assert (tmp_path / "fits/full-seed3/last.ckpt").exists()
    command()
    command("fresh=true")
    assert scores(tmp_path) == scores(tmp_path / "set-aside-1")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["train.count=1000000"], "This number of machines needs about"),
        (["larger.count=96", "larger.states=32", "larger.traces=2000", "larger.longest=32"], "larger machines needs"),
        (["train.count=4096", "batch_size=4096", "width=64"], "lower batch_size"),
        (["gates.audited=4096"], "The leak audit needs"),
        (["width=704", "cycles=8"], "Checking the gates needs"),
        (["width=4096"], "lower width or memory"),
        (["train.faults=30"], "more than the 24 transitions"),
        (["arms=[ful]"], "arms must be"),
    ],
)
def test_a_size_that_cannot_work_is_refused_before_any_case_is_drawn(options, complaint, command, monkeypatch):
    monkeypatch.delattr(run, "make_cases")
    set_free_memory(monkeypatch, 2 * 2**30)
    assert complaint in command(*options, status=2)


def test_a_failed_gate_stops_the_command(command, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "check_gates", lambda *_: [GateResult("Rows hold", False)])
    assert "Not so: Rows hold" in command(status=2) and not (tmp_path / "fits").exists()


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_stored_comparison_opens_whole(version, tmp_path):
    shutil.copytree(STORED / version / "controller", tmp_path, dirs_exist_ok=True)
    assert "Mechanics gates" in OUTPUT.write_report(tmp_path).read_text()


def test_the_first_releases_folder_is_still_that_of_the_protocol(tmp_path, capsys):
    shutil.copytree(STORED / "v1" / "controller", tmp_path / "controller-width16-3c929714")
    main(["controller", f"runs={tmp_path}", "resume=true"])
    assert "departs" not in (printed := capsys.readouterr().out) and "97.1%" in printed


def test_an_edited_damaged_or_newer_comparison_is_not_shown(tmp_path):
    stored = json.loads((STORED / "v2/controller/controller.json").read_bytes())
    unchecked = json.loads((STORED / "v1/controller/controller.json").read_bytes())
    for content, error in [
        (stored | {"protocol_violations": []}, InterventionError),
        (unchecked | {"results": []}, InterventionError),
        (unchecked | {"config": {}}, InterventionError),
        (stored | {"format_version": RESULTS.version + 1}, NewerFormatError),
    ]:
        (tmp_path / "controller.json").write_text(json.dumps(content))
        for show in (summary, OUTPUT.write_report):
            with pytest.raises(error):
                show(tmp_path)
