import json
import re
import subprocess
import sys

import pytest
from cli_support import run_main
from panel_support import SOURCE, passing_records, record_of, write_panel, write_record
from run_support import ROOT

from lightning_interventions.cli import main
from lightning_interventions.experiments.panel.gate import judge
from lightning_interventions.experiments.panel.report import figures as panel_figures
from lightning_interventions.experiments.panel.thresholds import thresholds
from lightning_interventions.experiments.train.protocol import INVARIANT_LIMITS, protocol_digest
from lightning_interventions.files import json_digest

RUN, NAME = ("bp", 32, 12), "method=bp depth=32 seed=12"


def gate(capsys, folder, *options):
    status = run_main("gate", folder, *options)
    said = capsys.readouterr()
    return status, said.out + said.err


def test_a_passing_panel_exits_with_zero_and_imports_no_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "lightning_interventions", "gate", "--json"]
    done = subprocess.run(
        [*command, write_panel(tmp_path, passing_records())], cwd=ROOT, capture_output=True, text=True
    )
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (0, "pass")
    assert "scipy" in done.stderr and "torch\n" not in done.stderr and "matplotlib" not in done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == [".interventions-files", "cells", "panel.json"]


def test_59_records_are_incomplete(tmp_path, capsys):
    records = passing_records()
    del records[RUN]
    status, said = gate(capsys, write_panel(tmp_path, records))
    assert status == 3 and f"missing: {NAME} has no record" in said and "INCOMPLETE (59 of 60" in said


def gpu(**changes):
    return lambda record: record["hardware"]["cards"][0].update(changes)


def resumed(record, **changes):
    record["resumes"].append(
        json.loads(json.dumps({key: record[key] for key in ("hardware", "source", "versions")})) | changes
    )


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda r: r["source"].update(sha256="f" * 64), f"mixed revisions: .*code ffff.*{NAME}"),
        (lambda r: r["source"].update(commit="f" * 40), f"mixed revisions: .*commit ffff.*{NAME}"),
        (lambda r: r["source"].update(dirty=True), f"source: {NAME}: .*dirty"),
        (lambda r: r["source"].update(dirty=None), "neither a git checkout nor an installed package"),
        (lambda r: resumed(r, source=SOURCE | {"dirty": True}), f"source: {NAME}: .*dirty"),
        (gpu(name="NVIDIA GeForce GTX 1080 Ti"), f"hardware: {NAME}: .*GTX 1080 Ti at GPU 5"),
        (gpu(index=6), f"hardware: {NAME}: .*GTX 1080 at GPU 6"),
        (lambda r: (resumed(r), r["resumes"][0]["hardware"].update(host="other")), "GPU 5 of other"),
        (lambda r: r["hardware"].update(visible_devices=None), "Visibility was not restricted"),
        (lambda r: r["counters"].update(test_evaluations=2), r"Test evaluations +\S+ +2 +== +1 +-1 +FAILS"),
        (lambda r: r.update(test_accuracy=float("nan")), f"not finite: {NAME}: test_accuracy is NaN"),
        (lambda r: r.update(test_loss=None), f"not finite: {NAME}: test_loss is NaN"),
        (lambda r: r["diagnostics"]["alignment_history"][0].update(value=None), "alignment_history is NaN"),
        (lambda r: r.update(status="diverged", reason="By step 9.", test_accuracy=None), "diverged. By step 9."),
        (lambda r: r["config"].update(epochs=199), f"setting: {NAME}: epochs is 199, where the protocol has 200"),
        (lambda r: r["counters"].update(examples=199 * 50_000), f"epochs: {NAME}: it trained for 199 epochs, not 200"),
        (lambda r: r["data"].update(train_images=45_000), "train_images is 45000"),
        (lambda r: r["data"].update(fingerprint="0" * 64), "mixed data"),
        (lambda r: r["config"].update(execution="eager"), "foreign: .*execution was 'auto' and is 'eager'"),
    ],
)
def test_a_record_that_breaks_the_protocol_is_refused_by_name(tmp_path, capsys, change, named):
    change((records := passing_records())[RUN])
    status, said = gate(capsys, write_panel(tmp_path, records))
    assert status == 1 and re.search(named, said), said


def test_the_frozen_records_share_a_revision_of_their_own(tmp_path):
    records = passing_records()
    records["kp", 20, 10]["source"] = SOURCE
    assert [fault["kind"] for fault in judge(write_panel(tmp_path, records))["faults"]] == ["mixed revisions"]


@pytest.mark.parametrize(
    ("place", "run", "named"),
    [
        ("copy", RUN, f"duplicate: {NAME} has two records"),
        ("cells/bp-32-12/set-aside-1", RUN, f"duplicate: {NAME} has two records"),
        ("pilot", ("bp", 32, 9), "foreign: pilot/record.json is method=bp depth=32 seed=9"),
    ],
)
def test_an_extra_record_is_refused(tmp_path, capsys, place, run, named):
    write_record(write_panel(tmp_path, passing_records()) / place, record_of(*run))
    status, said = gate(capsys, tmp_path)
    assert status == 1 and named in said


@pytest.mark.parametrize(
    ("edit", "status", "named"),
    [
        (lambda text: text.replace('"test_accuracy": 0.93', '"test_accuracy": 0.931'), 1, "altered: cells/bp-32-12"),
        (lambda text: text[:500], 1, "unreadable: cells/bp-32-12"),
        (lambda text: "[" * 9999, 1, "unreadable: cells/bp-32-12"),
        (lambda text: "[]", 1, "unreadable: cells/bp-32-12"),
        (lambda text: text.replace('"format_version": 2', '"format_version": 9'), 2, "upgrade"),
        (
            lambda text: "\ufeff" + json.dumps(json.loads(text), indent=1, sort_keys=True).replace("\n", "\r\n"),
            0,
            "PASS",
        ),
    ],
)
def test_a_records_checksum_covers_its_values_but_not_their_layout(tmp_path, capsys, edit, status, named):
    path = write_panel(tmp_path, passing_records()) / "cells/bp-32-12/record.json"
    path.write_bytes(edit(path.read_text()).encode())
    found, said = gate(capsys, tmp_path)
    assert found == status and named in said


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({"thresholds_sha256": "0"}, "thresholds"),
        ({"protocol_sha256": "0"}, "protocol"),
        ({"prerequisites": None}, "prerequisites"),
        ({"checksums": {NAME: "0"}}, "replaced"),
    ],
)
def test_a_panel_is_held_to_what_it_declared(tmp_path, changes, kind):
    result = judge(write_panel(tmp_path, passing_records(), **changes))
    assert (result["verdict"], [fault["kind"] for fault in result["faults"]]) == ("fail", [kind])


@pytest.mark.parametrize("kind", ["exploratory", None])
def test_an_exploratory_panel_never_passes(tmp_path, capsys, kind):
    status, said = gate(capsys, write_panel(tmp_path, passing_records(), kind))
    assert status == 4 and "EXPLORATORY" in said and "PASS" not in said


def test_an_exploratory_panel_cannot_be_relabelled(tmp_path, capsys):
    path = write_panel(tmp_path, passing_records(), "exploratory") / "panel.json"
    path.write_text(path.read_text().replace("exploratory", "protocol"))
    status, said = gate(capsys, tmp_path)
    assert status == 2 and said.startswith(f"error: {path} was edited or damaged: it does not match its panel_sha256.")


def test_a_sweep_over_other_keys_is_analysed_by_variant(tmp_path):
    for index, (lr, callbacks) in enumerate([(0.1, {}), (0.5, {}), (0.1, {"prune": {"_target_": "P", "to": 1}})]):
        record = record_of("kp", 20, 10)
        record["config"] |= {"lr": lr, "callbacks": callbacks}
        write_record(tmp_path / str(index), record)
    result = judge(tmp_path)
    assert (result["grid"]["methods"], result["faults"]) == (["kp +prune lr=0.1", "kp lr=0.1", "kp lr=0.5"], [])


def test_a_folder_without_records_is_refused(tmp_path, capsys):
    assert gate(capsys, tmp_path) == (2, f"error: {tmp_path} holds no record.json.\n")


def test_stored_panels_still_match_the_protocol_and_thresholds():
    """Changing either would fail every stored panel."""
    assert (protocol_digest()[:16], json_digest(thresholds())[:16]) == ("3e68101111eb378d", "e38c91bd591a9024")


def test_a_runs_summary_has_the_gates_limits():
    assert {name: thresholds()["clauses"][name]["at_most"] for name in INVARIANT_LIMITS} == INVARIANT_LIMITS


def test_a_panel_inside_a_folder_of_runs_is_never_pooled_with_them(tmp_path, capsys):
    write_panel(tmp_path / "panel-protocol", passing_records())
    status, said = gate(capsys, tmp_path)
    assert status == 2 and f"such as {tmp_path / 'panel-protocol'}" in said
    write_record(tmp_path / "pilot", record_of(*RUN))
    said = gate(capsys, tmp_path)[1]
    assert "1 of 1 records, 0 fault(s)" in said and "panels of their own: panel-protocol" in said


def test_a_sweeps_logs_point_to_its_runs(tmp_path, capsys):
    (logs := tmp_path / "sweeps/today").mkdir(parents=True)
    assert gate(capsys, logs)[1].endswith(f"logs: name {tmp_path}.\n")


def test_a_sweep_without_a_method_does_not_fail_that_methods_clauses(tmp_path, capsys):
    records = {run: record for run, record in passing_records().items() if run[0] in ("bp", "kp")}
    status, said = gate(capsys, write_panel(tmp_path, records, None))
    assert status == 3 and "FAIL" not in said and "need dfa or dynamic" in said


def test_a_sweep_over_image_folders_keeps_every_run_and_pairs_within_a_folder(tmp_path):
    def write(method, root, images, seed=10):
        record = record_of(method, 20, seed)
        record["config"]["data"] |= {"name": "folder", "root": root}
        record["data"]["fingerprint"] = images * 64
        write_record(tmp_path / f"{method}-{root}-{seed}", record)

    for method in ("bp", "kp"):
        write(method, "birds", "1")
        write(method, "cats", "2")
    result = judge(tmp_path)
    assert (result["records"], result["faults"]) == (4, [])
    assert [(row["method"], row["other"]) for row in result["differences"]] == [
        ("kp data.root=cats", "bp data.root=cats")
    ]
    write("bp", "cats", "3", seed=11)
    assert [fault["kind"] for fault in judge(tmp_path)["faults"]] == ["mixed data"]


def test_a_finished_panels_tables_no_longer_list_missing_cells(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "lightning_interventions.experiments.panel.report.page._results", lambda result: []
    )  # slow figures
    records = passing_records()
    last = records.pop(RUN)
    main(["report", str(write_panel(tmp_path, records))])
    assert NAME in (tmp_path / "tables/faults.csv").read_text()
    write_record(tmp_path / "last", last)
    main(["report", str(tmp_path)])
    assert NAME not in (tmp_path / "tables/faults.csv").read_text()


def test_long_names_of_variants_fit_in_their_figures(tmp_path):
    for value in (1, 2):
        record = record_of("kp", 20, 10)
        record["config"] |= dict.fromkeys(
            ("lr", "batch_size", "accumulate", "clip_norm", "weight_decay"), value * 10**9
        )
        write_record(tmp_path / str(value), record)
    result = judge(tmp_path)
    for figure in (panel_figures.by_depth(result, "accuracy", "accuracy"), panel_figures.cosines(result)):
        figure.draw_without_rendering()
        assert figure.legends[0].get_window_extent().width <= figure.bbox.width
