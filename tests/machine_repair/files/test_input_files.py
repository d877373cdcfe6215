"""Files as people save them give the clean files' result, or a message with the file and line."""

import json
import unicodedata

import numpy as np
import pytest
from repair_support import DOOR, DOOR_TRACES, as_lines, trace, write_inputs

from lightning_interventions import repair
from lightning_interventions.errors import InterventionError

MACHINE, TRACES = json.dumps(DOOR, indent=2), as_lines(DOOR_TRACES)
REPAIRED = json.loads(MACHINE)
REPAIRED["transitions"]["open"]["key"], REPAIRED["transitions"]["locked"]["push"] = "open", "locked"
REPAIRED["observations"]["jammed"]["light"] = "blinking"


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n" + text.replace("\n", " \t\n\n"),
        str.strip,
    ],
    ids=["byte-order mark", "CRLF", "CR", "blank lines", "no last newline"],
)
def test_the_way_a_file_is_saved_changes_nothing(saved, tmp_path):
    result = repair(*write_inputs(tmp_path, saved(MACHINE), saved(TRACES)))
    assert result.machine == REPAIRED
    assert result.account["inputs"] == repair(*write_inputs(tmp_path)).account["inputs"]


def test_joined_logs_extra_keys_and_left_out_rows(tmp_path):
    machine = json.loads(MACHINE) | {"title": "door", "initial": ["shut", 1.5]}
    del machine["transitions"]["open"]["key"], machine["observations"]["jammed"]
    traces = "\ufeff" + as_lines([each | {"note": "a\u2028b"} for each in DOOR_TRACES], ensure_ascii=False)
    result = repair(*write_inputs(tmp_path, machine, traces * 2))
    assert result.machine == REPAIRED | {"title": "door", "initial": ["shut", 1.5]}
    assert result.account["traces"] == 5


def renamed(text, names):
    for old, new in names.items():
        text = text.replace(f'"{old}"', new)
    return text


def test_other_scripts_and_decomposed_accents(tmp_path):
    names = {"shut": '"fermé"', "open": '"開"', "push": '"толкать"', "light": '"ضوء"', "on": '"💡"', "off": '"éteint"'}
    traces = unicodedata.normalize("NFD", renamed(TRACES, names))
    result = repair(*write_inputs(tmp_path / "мои файлы", renamed(MACHINE, names), traces), tmp_path / "結果 1")
    assert result.machine == json.loads(renamed(json.dumps(REPAIRED), names))
    assert "толкать" in (result.folder / "machine.json").read_text(encoding="utf-8")


@pytest.mark.parametrize("spell", [int, float, str])
def test_numbers_as_names_match_however_they_are_spelt_and_stay_numbers(spell):
    machine = {"transitions": {0: {7: None}, 1: {7: 0}}, "observations": {0: {9: 0}, 1: {9: None}}}
    traces = [
        trace(spell(start), [spell(7)] * steps, spell(answer), spell(9))
        for start, steps, answer in [(0, 0, 0), (0, 1, 5), (1, 0, 5)]
    ]
    assert repair(machine, traces).machine == {
        "transitions": {"0": {"7": 1}, "1": {"7": 0}},
        "observations": {"0": {"9": 0}, "1": {"9": spell(5)}},
    }


def test_true_is_not_one_and_versions_are_not_numbers():
    machine = {
        "transitions": {"1.1": {"a": None}, "1.10": {"a": "1.1"}},
        "observations": {"1.1": {"ok": 1}, "1.10": {"ok": True}},
    }
    result = repair(machine, [trace("1.1", np.array(["a"]), np.True_, "ok")])
    assert result.machine["transitions"]["1.1"] == {"a": "1.10"}
    assert json.dumps(result.machine["observations"]) == json.dumps(machine["observations"])


def test_one_seen_answer_determines_nothing_unless_it_is_the_only_one_listed():
    machine = {"transitions": {"p": {}, "q": None}, "observations": {"p": {"light": "on"}}}
    row = repair(machine, []).account["rows"][1]
    assert (row["value"], row["candidates"], row["or_unseen_answer"]) == (None, ["on"], True)
    assert repair(machine | {"answers": {"light": ["on"]}}, []).machine["observations"]["q"] == {"light": "on"}


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ('{"start": "shut", "actions": ["pu', "malformed JSON at column 31"),
        ("[" * 100_000, "nested too deeply"),
        ("[1]", "one JSON object"),
        ('{"start": "shut", "start": "open", "actions": [], "observer": "light", "answer": "on"}', "given twice"),
        ('{"start": "shut", "actions": [], "answer": "off"}', 'no "observer"'),
        (trace("shutt", [], "on"), r"unknown state 'shutt' \(did you mean 'shut'\?\)"),
        (trace("shut", ["kick"], "on"), "unknown action 'kick'"),
        (trace("shut", [], "on", "bell"), "unknown observer 'bell'"),
        (trace("shut", "push", "on"), "must be a list"),
        (trace("shut", {"push": 1}, "on"), "must be a list"),
        (trace("shut", [["push"]], "on"), "not a list"),
        (trace("shut", [], None), "not null"),
        (trace("shut", [], float("nan")), "not NaN"),
        (trace("shut", [], "Off "), "looks like 'off'"),
        (trace("shut", [], "\ud800"), "surrogate"),
        (trace("shut", [], "x" * 1001), "longer than 1,000"),
        (trace("shut", ["key"] * 10_001, "off"), "limit is 10,000"),
        (trace("open", ["key"], "off"), "'off' contradicts line 2, .* give 'on'"),
    ],
    ids=lambda value: str(value)[:30].encode(errors="replace").decode(),
)
def test_a_bad_trace_is_refused_with_its_line(line, complaint, tmp_path):
    text = f"{TRACES}\n{line if isinstance(line, str) else json.dumps(line)}\n{TRACES}"
    with pytest.raises(InterventionError, match=rf"traces\.jsonl, line 7: .*{complaint}"):
        repair(*write_inputs(tmp_path, MACHINE, text), tmp_path / "out", distrust=0)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("old", "new", "line", "complaint"),
    [
        ('"key": "jammed"', '"key": jammed', 17, "malformed JSON"),
        ('"key": "jammed"', '"key": "stuck"', 17, "unknown state 'stuck'"),
        ('"key": "jammed"', '"key": ["jammed"]', 17, "not a list"),
        ('"key": "jammed"', '"push": "jammed"', 17, "'push' is given twice"),
        ('"jammed": {\n      "light"', '"stuck": {\n      "light"', 30, "unknown state 'stuck'"),
        ('{\n      "light": null\n    }', '"off"', 30, "'jammed' must hold a JSON object"),
        ('"observations"', '"observation"', 1, 'needs "observations"'),
        ('"observations"', '"answers": {"light": ["on"]},\n"observations"', 23, "unknown answer of 'light' 'off'"),
        ('"observations"', '"answers": {"light": "on"},\n"observations"', 20, "must be a list"),
        (MACHINE, "\n[]", 2, "the file must hold a JSON object"),
        (MACHINE, "", 1, "malformed JSON"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_machine_is_refused_with_its_line(old, new, line, complaint, tmp_path):
    with pytest.raises(InterventionError, match=rf"machine\.json, line {line}: .*{complaint}"):
        repair(*write_inputs(tmp_path, MACHINE.replace(old, new)))


def test_a_listed_observer_takes_no_new_answer():
    with pytest.raises(InterventionError, match=r"traces, line 5: unknown answer of 'light' 'blinking'"):
        repair(DOOR | {"answers": {"light": ["on", "off"]}}, DOOR_TRACES)


def test_unreadable_and_oversized_inputs(tmp_path):
    machine, traces = write_inputs(tmp_path, MACHINE, TRACES.replace("blinking", "é").encode("cp1252"))
    with pytest.raises(InterventionError, match=r"traces\.jsonl, line 5: this is not UTF-8"):
        repair(machine, traces)
    with pytest.raises(InterventionError, match=r"Cannot read .*absent"):
        repair(machine, tmp_path / "absent")
    with traces.open("wb") as file:
        file.truncate(500_000_001)
    with pytest.raises(InterventionError, match="limit of 500 MB"):
        repair(machine, traces)
    with pytest.raises(InterventionError, match="the limit is 25,000,000"):
        repair({"transitions": {state: {"a": 0} for state in range(4000)}, "observations": {0: {"o": 0}}}, [])
    with pytest.raises(InterventionError, match="traces must be a path, or values that JSON can hold"):
        repair(machine, None)


def test_more_answers_than_states_are_refused_without_a_search():
    machine = {"transitions": {state: {"a": None} for state in range(30)}, "observations": {0: {"o": None}}}
    with pytest.raises(InterventionError, match=r"lines 1, 2, .* and 19 more: no machine of 30 states"):
        repair(machine, [trace(0, ["a"] * steps, steps, "o") for steps in range(100)])
