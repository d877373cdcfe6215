import json
from dataclasses import replace

import pytest
from typing_extensions import TypedDict

from lightning_interventions.errors import InterventionError
from lightning_interventions.experiments.common import output_folder
from lightning_interventions.experiments.common.command import CommandOutput
from lightning_interventions.experiments.common.output_folder import FILE_LIST, OutputFolder
from lightning_interventions.experiments.common.stored import JsonFormat


class Shape(TypedDict):
    answer: int


MARKER = JsonFormat("answer.json", 2, Shape)
OUTPUT = CommandOutput("answer", "", MARKER, files=("parts/*.bin",))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def run(path, fresh=False):
    with OUTPUT.open_folder(path, fresh=fresh) as folder:
        folder.write_json(MARKER, {"answer": 42})
        folder.write("parts/a.bin", b"ours")


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize(
    ("name", "text"), [("answer.json", '{"format_version": 1}'), ("parts/a.bin", "mine"), ("quantum.json", "{}")]
)
def test_a_file_that_merely_has_one_of_our_names_stays_where_it_is(tmp_path, name, text, fresh):
    put(tmp_path / name, text)
    with pytest.raises(InterventionError, match=name):
        run(tmp_path, fresh)
    assert contents(tmp_path) == {name: text.encode()}


def test_a_link_of_one_of_our_names_is_the_users_even_if_it_leads_nowhere(tmp_path):
    (tmp_path / "answer.json").symlink_to("elsewhere")
    with pytest.raises(InterventionError, match="did not write"):
        run(tmp_path)
    assert (tmp_path / "answer.json").is_symlink()


def test_fresh_sets_aside_our_files_and_no_others(tmp_path):
    run(tmp_path)
    ours = contents(tmp_path)
    for name in ("parts/b.bin", "notes.txt", "set-aside-1", ".lock"):
        put(tmp_path / name, "mine")
    run(tmp_path, fresh=True)
    assert contents(tmp_path / "set-aside-2") == ours
    assert {(tmp_path / name).read_text() for name in ("parts/b.bin", "notes.txt", "set-aside-1", ".lock")} == {"mine"}


def test_a_file_of_ours_that_the_user_edited_is_neither_replaced_nor_removed(tmp_path):
    run(tmp_path)
    put(tmp_path / "parts/a.bin", "annotated")
    OutputFolder(tmp_path).remove("parts/a.bin")
    run(tmp_path)
    assert [contents(tmp_path)[name] for name in ("parts/a.bin", "set-aside-1/parts/a.bin")] == [b"ours", b"annotated"]


def test_a_folder_of_the_first_release_is_ours_by_its_valid_marker(tmp_path):
    put(tmp_path / "answer.json", json.dumps({"format_version": 1, "answer": 1}))
    for name in ("parts/a.bin", "parts/mine.txt", "report.html", "tables/a.csv", "tables/mine.csv"):
        put(tmp_path / name, name)
    put(tmp_path / ".report-files", "tables/a.csv")
    run(tmp_path, fresh=True)
    assert set(contents(tmp_path / "set-aside-1")) == {"answer.json", "parts/a.bin", "report.html", "tables/a.csv"}


def test_kills_between_listing_a_file_and_writing_it_lose_nothing(tmp_path, monkeypatch):
    OutputFolder(tmp_path).write("a", b"first")
    with monkeypatch.context() as patched:
        patched.setattr(output_folder, "atomic_write", lambda _: exit())
        for content in (b"second", b"third"):
            with pytest.raises(SystemExit):
                OutputFolder(tmp_path).write("a", content)
    with (tmp_path / FILE_LIST).open("a") as listing:
        listing.write('\n["cut sho')
    OutputFolder(tmp_path).write("a", b"fourth")
    OutputFolder(tmp_path).write("a", b"fifth")
    assert contents(tmp_path) == {"a": b"fifth"}


def test_another_process_may_rewrite_our_files_meanwhile(tmp_path):
    one, other = OutputFolder(tmp_path), OutputFolder(tmp_path)
    for number, folder in enumerate([one, other, other, other, one]):
        folder.write("a", bytes([number]))
    assert contents(tmp_path) == {"a": b"\4"}


def test_a_damaged_list_never_leads_outside_the_folder(tmp_path):
    put(tmp_path / "mine", "mine")
    lines = (["../mine", "*"], [str(tmp_path / "mine"), "*"], [".", "*"], [1, 2], "ab", ["x\0", "*"])
    put(tmp_path / "out" / FILE_LIST, "\n".join(map(json.dumps, lines)))
    run(tmp_path / "out", fresh=True)
    assert set(contents(tmp_path)) == {"mine", "out/answer.json", "out/parts/a.bin"}


def test_one_process_at_a_time_has_the_folder(tmp_path):
    with OUTPUT.open_folder(tmp_path), pytest.raises(InterventionError, match="Another process"):
        run(tmp_path)
    run(tmp_path)


def test_a_common_name_marks_a_folder_only_if_the_file_is_valid(tmp_path):
    command = replace(OUTPUT, results="final.json")
    put(tmp_path / "answer.json", '{"mine": 1}')
    assert command.results_in(tmp_path) is None
    (tmp_path / "answer.json").write_bytes(MARKER.encode({"answer": 1}))
    assert command.results_in(tmp_path) == "answer.json"
