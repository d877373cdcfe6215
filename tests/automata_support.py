"""Machines and logs made by AALpy, which shares no code with the product."""

import random

from aalpy.utils import generate_random_deterministic_automata, load_automaton_from_file, save_automaton_to_file

LAMP = """digraph g {
__start0 [label="" shape="none"];
s0 [shape="circle" label="s0"];
s1 [shape="circle" label="s1"];
s0 -> s1 [label="press / on"];
s0 -> s0 [label="wait / dark"];
s1 -> s0 [label="press / off"];
s1 -> s1 [label="wait / lit"];
__start0 -> s0;
}
"""


def random_automaton(kind, seed, states=6):
    saved = random.getstate()
    random.seed(seed)
    try:
        return generate_random_deterministic_automata(kind, states, 3, 3)
    finally:
        random.setstate(saved)


def as_dot(automaton):
    return save_automaton_to_file(automaton, file_type="string")


def outputs_of(automaton, inputs):
    automaton.reset_to_initial()
    return [automaton.step(each) for each in inputs]


def random_log(automaton, seed, count=150, length=8):
    rng, alphabet = random.Random(seed), automaton.get_input_alphabet()
    words = [rng.choices(alphabet, k=length) for _ in range(count)]
    return [{"inputs": word, "outputs": outputs_of(automaton, word)} for word in words]


def rows_of(automaton):
    return automaton.initial_state.state_id, {
        state.state_id: (
            {name: target.state_id for name, target in state.transitions.items()},
            [getattr(state, name, None) for name in ("output_fun", "output", "is_accepting")],
        )
        for state in automaton.states
    }


def loaded_rows(path, kind):
    return rows_of(load_automaton_from_file(path, kind))


def written(path, text):
    path.write_bytes(text.encode())
    return path
