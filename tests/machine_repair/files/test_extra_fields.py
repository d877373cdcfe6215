"""A field that is not read is either harmless, or an error that names it, its line and the way out."""

import json

import pytest
from repair_support import DOOR, DOOR_TRACES, trace, write_inputs

from lightning_interventions import repair
from lightning_interventions.errors import InterventionError

NUMBERED = {"transitions": {0: {"a": 1}, 1: {"a": 2}, 2: {"a": 0}}, "observations": {n: {"light": n} for n in range(3)}}


def nested(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("outputs", ["beep", "beep"]),
        ("Output", 7),
        ("test_outputs", [4, 4]),
        ("inputs", ["push", "push"]),
        ("answers", ["off", "off"]),
        ("answer2", "on"),
        ("finalState", "locked"),
        ("visited_states", ["locked"] * 3),
        ("responses", [200, 404]),
        ("light", "dim"),
        ("accepted", False),
        ("label", 1),
        ("ended_in", "locked"),
        ("sortie", "on"),
        ("heard", ["click", None]),
        ("readings", {"light": "dim"}),
        ("steps", [{"in": "push", "output": "click"}]),
    ],
    ids=str,
)
def test_evidence_in_a_trace_is_never_ignored(field, value, tmp_path):
    traces = [*DOOR_TRACES[:2], DOOR_TRACES[2] | {field: value}, *DOOR_TRACES[3:]]
    with pytest.raises(InterventionError, match=f"traces.jsonl, line 3: '{field}' seems .* Write a trace for each"):
        repair(*write_inputs(tmp_path, DOOR, traces), tmp_path / "out")
    assert not (tmp_path / "out").exists()
    traces[2] = DOOR_TRACES[2] | {"meta": {field: value}}
    assert repair(DOOR, traces).account == repair(DOOR, DOOR_TRACES).account


@pytest.mark.parametrize(
    ("wrong", "right"), [("anwser", "answer"), ("Start", "start"), ("action", "actions"), ("observer ", "observer")]
)
def test_a_misspelt_field_of_a_trace_is_named_with_or_without_the_right_one(wrong, right):
    both = DOOR_TRACES[0] | {wrong: DOOR_TRACES[0][right]}
    with pytest.raises(InterventionError, match=f"line 1: '{wrong}' "):
        repair(DOOR, [both])
    del both[right]
    with pytest.raises(InterventionError, match=f"line 1: '{wrong}' looks like a misspelling of \"{right}\""):
        repair(DOOR, [both])


def test_bookkeeping_in_a_trace_changes_nothing():
    harmless = {
        "id": "open",
        "note": "on",
        "session": "locked",
        "start_time": "12:00",
        "startedAt": 3,
        "output_file": "a.log",
        "n_actions": 2,
        "tags": ["on"],
        "label": "smoke test",
        "end": "2031-01-02T03:04:05",
        "outputs": None,
        "weight": 1,
        "retried": True,
        "client": {"os": "plan9", "port": 1},
    }
    traces = [each | harmless | {"t": [0.5] * len(each["actions"])} for each in DOOR_TRACES]
    assert repair(DOOR, traces).account == repair(DOOR, DOOR_TRACES).account


def test_a_field_is_judged_by_all_its_values():
    shops = [each | {"shop": name} for each, name in zip(DOOR_TRACES, ["open", "open", "closed"], strict=False)]
    assert repair(DOOR, shops).account["traces"] == 3


def test_a_number_is_taken_for_a_state_only_where_the_name_or_the_length_suggests_one():
    walk = trace(0, ["a", "a"], 2)
    assert repair(NUMBERED, [walk | {"trial": 2, "grid": [1]}]).account["traces"] == 1
    for extra in ({"end": 2}, {"via": [0, 1, 2]}):
        with pytest.raises(InterventionError, match="seems to say what the system did"):
            repair(NUMBERED, [walk | extra])


@pytest.mark.parametrize(
    ("field", "value", "complaint"),
    [
        ("answer", {"light": ["on"]}, 'misspelling of "answers"'),
        ("Transitions", {"shut": {"kick": "open"}}, 'misspelling of "transitions"'),
        ("outputs", {"shut": {"push": 1}}, "how the machine behaves"),
        ("lambda", {"shut": {"push": "click"}}, "how the machine behaves"),
        ("light", {"jammed": "on"}, "how the machine behaves"),
        ("traces", DOOR_TRACES, "how the machine behaves"),
        ("states", ["shut", "ajar"], "has 'ajar', which is no state"),
        ("states", {"jammed": {"output": "on"}}, "how the machine behaves"),
        ("alphabet", ["push", "kick"], "has 'kick', which is no action"),
        ("observers", ["light", "bell"], "has 'bell', which is no observer"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_evidence_in_a_machine_is_never_ignored(field, value, complaint, tmp_path):
    with pytest.raises(InterventionError, match=f'machine.json, line 34: .{field}. .*{complaint}.*under "meta"'):
        repair(*write_inputs(tmp_path, DOOR | {field: value}))


def test_other_fields_of_a_machine_are_copied():
    harmless = {
        "name": "door",
        "start": "shut",
        "initial_state": "shut",
        "accepting": ["open"],
        "states": ["shut", "open", "locked", "jammed"],
        "actions": ["push", "key"],
        "state_descriptions": {"shut": "closed"},
        "state_colours": {"shut": "red"},
        "observers": 1,
        "costs": {"shut": {"push": 1.5}},
        "meta": {"outputs": {"shut": {"push": "click"}}},
    }
    assert repair(DOOR | harmless, DOOR_TRACES).machine == repair(DOOR, DOOR_TRACES).machine | harmless


@pytest.mark.parametrize(
    ("value", "complaint"),
    [*((nested(depth), "nested too deeply") for depth in (101, 900, 975, 50_000)), ("9" * 5000, "too long")],
    ids=lambda value: str(len(value)),
)
def test_an_extra_value_that_cannot_be_copied_is_refused_before_anything_is_written(value, complaint, tmp_path):
    with pytest.raises(InterventionError, match=complaint):
        repair(*write_inputs(tmp_path, f'{json.dumps(DOOR)[:-1]}, "meta": {value}}}'), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_deep_or_circular_values_from_python_are_refused():
    deep, circular = [], []
    circular.append(circular)
    for _ in range(5000):
        deep = [deep]
    for value in (deep, circular):
        with pytest.raises(InterventionError, match="values that JSON can hold"):
            repair(DOOR, [DOOR_TRACES[0] | {"note": value}])
    assert repair(DOOR | {"meta": json.loads(nested(99))}, DOOR_TRACES).account["complete"]
