"""Machines and traces as users write them, and references that share no code with the product."""

import json
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import psutil

STORED = Path(__file__).parent / "stored"
DOOR = {
    "transitions": {
        "shut": {"push": "open", "key": "locked"},
        "open": {"push": "shut", "key": None},
        "locked": {"push": "shut", "key": "shut"},
        "jammed": {"push": None, "key": "jammed"},
    },
    "observations": {
        "shut": {"light": "off"},
        "open": {"light": "on"},
        "locked": {"light": "off"},
        "jammed": {"light": None},
    },
}


def trace(start, actions, answer, observer="light"):
    return {"start": start, "actions": actions, "observer": observer, "answer": answer}


DOOR_TRACES = [
    trace("shut", ["push"], "on"),
    trace("open", ["key"], "on"),
    trace("locked", ["push", "push"], "off"),
    trace("locked", ["push", "key", "push"], "on"),
    trace("jammed", [], "blinking"),
]


def as_lines(traces, **options):
    return "".join(json.dumps(each, **options) + "\n" for each in traces)


def write_inputs(folder, machine=DOOR, traces=DOOR_TRACES):
    """Text or bytes go into the files as they are."""
    folder.mkdir(parents=True, exist_ok=True)
    machine = json.dumps(machine, indent=2) if isinstance(machine, dict) else machine
    traces = as_lines(traces) if isinstance(traces, list) else traces
    paths = folder / "machine.json", folder / "traces.jsonl"
    for path, content in zip(paths, (machine, traces), strict=True):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return paths


def set_free_memory(monkeypatch, size):
    memory = psutil.virtual_memory()._replace(available=size)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)


def answer_of(machine, asked):
    state = asked["start"]
    for action in asked["actions"]:
        state = machine["transitions"][str(state)][action]
    return machine["observations"][str(state)][asked["observer"]]


def as_document(table):
    """The last column is the observer "o", with the answers 0 and 1; the others are the actions "a", "b", ..."""
    rows = [[None if value < 0 else value for value in row] for row in np.asarray(table).tolist()]
    return {
        "transitions": {str(state): dict(zip("abc", row[:-1], strict=False)) for state, row in enumerate(rows)},
        "observations": {str(state): {"o": row[-1]} for state, row in enumerate(rows)},
        "answers": {"o": [0, 1]},
    }


@cache
def every_table(states, actions):
    sizes = ([states] * actions + [2]) * states
    return np.indices(sizes, np.int8).reshape(len(sizes), -1).T.reshape(-1, states, actions + 1)


def answers_of(tables, asked):
    states, each = np.full(len(tables), int(asked["start"])), np.arange(len(tables))
    for action in asked["actions"]:
        states = tables[each, states, "abc".index(action)]
    return tables[each, states, -1]


def every_repair(declared, traces):
    """The fewest changes and all the repairs, by trying every machine."""
    tables = every_table(len(declared), declared.shape[1] - 1)
    for each in traces:
        tables = tables[answers_of(tables, each) == each["answer"]]
    changes = ((tables != declared) & (declared >= 0)).sum((1, 2))
    return (int(changes.min()), tables[changes == changes.min()]) if len(tables) else (None, tables)


def small_problem(seed, states=3, actions=2, faults=1, nulls=2, longest=5):
    rng = np.random.default_rng(seed)
    sizes = np.array([[states] * actions + [2]] * states)
    truth = rng.integers(sizes)
    declared, rows = truth.copy(), rng.permutation(truth.size)
    declared.flat[rows[:faults]] = (truth + rng.integers(1, sizes.clip(2))).flat[rows[:faults]] % sizes.flat[
        rows[:faults]
    ]
    declared.flat[rows[faults : faults + nulls]] = -1
    traces = []
    for _ in range(rng.integers(2, 10 * states)):
        word = rng.choice(list("abc"[:actions]), rng.integers(longest + 1)).tolist()
        asked = trace(int(rng.integers(states)), word, None, "o")
        traces.append(asked | {"answer": int(answers_of(truth[None], asked)[0])})
    return declared, traces


def words_up_to(length, actions="ab"):
    return [list(word) for size in range(length + 1) for word in product(actions, repeat=size)]
