"""Machine repair beside AALpy's passive learners: time through the command, and traces needed for the exact machine.

AALpy learns from the traces alone, and cannot use a faulty machine; the rows of a blank machine level that. It takes a
trace's start as a first input, and is told every observer's answer where we are told one.

`python scripts/bench_repair.py [MEALY.dot]` prints only the rows for logs of sequences, on that or a random machine.
"""

import json
import random
import signal
import sys
import tempfile
import warnings
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from aalpy.learning_algs import run_EDSM, run_RPNI
from aalpy.utils import generate_random_deterministic_automata, load_automaton_from_file, save_automaton_to_file
from aalpy.utils.ModelChecking import bisimilar
from bench import print_rows
from timing import Row, best_time, command_seconds

from lightning_interventions import repair
from lightning_interventions.machine_repair.machine import UNKNOWN, Machine
from lightning_interventions.machine_repair.synthetic.random_machines import deep_faults, random_machine, random_traces

LEARNERS = {"RPNI": run_RPNI, "EDSM": run_EDSM}
LADDER = [round(10 * 2 ** (step / 4)) for step in range(54)]
PEER_CPU_SECONDS = 15  # with too few traces it builds thousands of states, for minutes; success takes a few seconds


@dataclass
class Problem:
    truth: Machine
    declared: dict[str, Any]
    traces: list[dict[str, Any]]

    @classmethod
    def draw(cls, seed: int, states: int, faults: int | None, count: int, lengths: range = range(1, 13)) -> "Problem":
        """With `faults` None, every row is null and there is one observer, so both sides know the same."""
        rng, wrong = np.random.default_rng(seed), None
        while wrong is None or len(wrong) < (faults or 0):
            truth = random_machine(rng, states, observers=1 if faults is None else 2)
            wrong = dict(list(dict(rng.permutation(deep_faults(truth)).tolist()).items())[: faults or 0])
        table = np.full_like(truth.table, UNKNOWN) if faults is None else truth.table.copy()
        table.flat[list(wrong)] = list(wrong.values())
        traces = [
            {
                "start": truth.states[start],
                "actions": [truth.symbols[action] for action in word[:-1]],
                "observer": truth.symbols[word[-1]],
                "answer": truth.values(word[-1])[answer],
            }
            for start, word, answer, _ in random_traces(rng, truth, rng.choice(lengths, count))
        ]
        return cls(truth, as_document(truth.with_table(table)), [traces[index] for index in rng.permutation(count)])

    def for_peer(self, count: int) -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
        truth, data = as_document(self.truth), []
        for trace in self.traces[:count]:
            state = trace["start"]
            for action in trace["actions"]:
                state = truth["transitions"][state][action]
            data.append(((trace["start"], *trace["actions"]), tuple(truth["observations"][state].values())))
        return data

    def is_learnt(self, model: Any) -> bool:
        """Whether the peer's model answers every word of one or more actions as the truth does."""
        truth, seen = as_document(self.truth), set()
        pending = [(state, model.initial_state.transitions.get(state), False) for state in self.truth.states]
        while pending:
            state, node, is_read = entry = pending.pop()
            if node is None or (is_read and node.output != tuple(truth["observations"][state].values())):
                return False
            if entry not in seen:
                seen.add(entry)
                pending += [(to, node.transitions.get(by), True) for by, to in truth["transitions"][state].items()]
        return True

    def is_repaired(self, machine: dict[str, Any]) -> bool:
        """Rows must be right, not just behave so; only the answers of a state that no action leads to may be null."""
        truth = as_document(self.truth)
        entered = {state for row in truth["transitions"].values() for state in row.values()}
        is_read_right = all(machine["observations"][state] == truth["observations"][state] for state in entered)
        return is_read_right and machine["transitions"] == truth["transitions"]


def as_document(machine: Machine) -> dict[str, Any]:
    def part(symbols: range) -> dict[str, Any]:
        return {
            state: {machine.symbols[each]: (*machine.values(each), None)[row[each]] for each in symbols}
            for state, row in zip(machine.states, machine.table.tolist(), strict=True)
        }

    actions = len(machine.actions)
    return {"transitions": part(range(actions)), "observations": part(range(actions, len(machine.symbols)))}


def time_rows(states: int, faults: int, count: int, lengths: range = range(1, 13), peer: bool = True) -> Iterator[Row]:
    problem = Problem.draw(0, states, faults, count, lengths)
    with tempfile.TemporaryDirectory() as scratch:
        machine, traces, out = (Path(scratch, name) for name in ("machine.json", "traces.jsonl", "out"))
        machine.write_text(json.dumps(problem.declared))
        traces.write_text("".join(json.dumps(trace) + "\n" for trace in problem.traces))
        keys = [f"machine={machine}", f"traces={traces}", f"out={out}"]
        whole = command_seconds("repair", *keys, statuses=(0, 1))  # 1 if it is incomplete
        is_exact = problem.is_repaired(json.loads((out / "machine.json").read_bytes()))
        work, _ = best_time(partial(repair, machine, traces), runs=1)
    case = f"Repair {states} states, {faults} faults, {count:,} traces of {lengths[0]}-{lengths[-1]}"
    ours = f"{work:.3g} s{'' if is_exact else ', not exact'}; command {whole:.2g} s"
    if not peer:
        yield case, ours, "not run", ""
        return
    theirs, model = best_time(partial(run_RPNI, problem.for_peer(count), "moore", print_info=False), runs=1)
    verdict = "" if problem.is_learnt(model) else ", not exact"
    yield case, ours, f"AALpy RPNI {theirs:.3g} s{verdict}", f"{theirs / work:.2g}x"


def sequence_rows(path: str | None = None, count: int = 4000) -> Iterator[Row]:
    """Three wrong and three missing edges, among those that the log uses ten times or more."""
    random.seed(0)
    truth = (
        load_automaton_from_file(path, "mealy") if path else generate_random_deterministic_automata("mealy", 57, 12, 9)
    )
    alphabet, visits = truth.get_input_alphabet(), Counter[tuple[str, str]]()
    log: list[dict[str, list[str]]] = []
    for _ in range(count):
        truth.reset_to_initial()
        log.append(trace := {"inputs": random.choices(alphabet, k=12), "outputs": []})
        for name in trace["inputs"]:
            visits[truth.current_state.state_id, name] += 1
            trace["outputs"].append(truth.step(name))
    faulty = truth.copy()
    for number, (state_id, name) in enumerate(random.sample([edge for edge in visits if visits[edge] >= 10], 6)):
        target = (transitions := faulty.get_state_by_id(state_id).transitions).pop(name)
        if number < 3:
            transitions[name] = random.choice([each for each in faulty.states if each is not target])
    with tempfile.TemporaryDirectory() as scratch:
        machine, traces, out = (Path(scratch, name) for name in ("model.dot", "log.jsonl", "out"))
        machine.write_text(save_automaton_to_file(faulty, file_type="string"))
        traces.write_text("".join(json.dumps(trace) + "\n" for trace in log))
        whole = command_seconds("repair", f"machine={machine}", f"traces={traces}", f"out={out}")
        counts = json.loads((out / "repair.json").read_bytes())["counts"]
    prefixes = {tuple(trace["inputs"][: step + 1]): trace["outputs"][step] for trace in log for step in range(12)}
    theirs, model = best_time(partial(run_RPNI, list(prefixes.items()), "mealy", print_info=False), runs=1)
    yield (
        f"Repair a Mealy machine of {len(truth.states)} states, {count:,} traces",
        f"command {whole:.2g} s, {counts['corrected']} corrected, {counts['filled']} filled",
        f"AALpy RPNI {theirs:.3g} s{'' if bisimilar(truth, model) else ', not exact'}",
        f"{theirs / whole:.2g}x",
    )


def traces_row(states: int, faults: int | None, seeds: int, learners: tuple[str, ...]) -> Row:
    """The median count that gives the exact machine, by bisection on the ladder."""
    needed: dict[str, list[float]] = {name: [] for name in ("ours", *learners)}
    for seed in range(seeds):
        problem = Problem.draw(seed, states, faults, 1000 * states)
        ladder = [count for count in LADDER if count <= len(problem.traces)]
        for name, counts in needed.items():
            counts.append([*ladder, np.inf][bisect_left(ladder, True, key=partial(suffices, problem, name))])
    ours, *theirs = map(median, needed.values())
    peers = ", ".join(f"{name} {count:,.0f}" for name, count in zip(learners, theirs, strict=True))
    case = f"Traces for the exact {states} states, {'all rows null' if faults is None else f'{faults} faults'}"
    return case, f"{ours:,.0f}", f"AALpy {peers}", f"{ours / min(theirs):.2f} as many"


def suffices(problem: Problem, name: str, count: int) -> bool:
    if name == "ours":
        return problem.is_repaired(repair(problem.declared, problem.traces[:count], seconds=1).machine)
    data = problem.for_peer(count)
    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, PEER_CPU_SECONDS)
    try:
        with warnings.catch_warnings(action="ignore"):
            return problem.is_learnt(LEARNERS[name](data, "moore", print_info=False))
    except TimeoutError:
        return False
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def give_up(*_: object) -> None:
    raise TimeoutError


def rows() -> Iterator[Row]:
    yield from time_rows(8, 3, 1000)
    yield from time_rows(100, 10, 100_000)
    yield from time_rows(100, 10, 100_000, range(20, 41), peer=False)
    yield from time_rows(1000, 100, 1_000_000, peer=False)
    yield from sequence_rows()
    yield traces_row(8, 3, 5, ("RPNI", "EDSM"))
    yield traces_row(8, None, 3, ("RPNI", "EDSM"))
    yield traces_row(100, 10, 1, ("RPNI",))


if __name__ == "__main__":
    print_rows(sequence_rows(sys.argv[1] if sys.argv[1:] else None))
