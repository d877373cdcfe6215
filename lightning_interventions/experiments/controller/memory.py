"""Refuses a comparison that cannot fit in memory. The factors are rounded from measured peaks."""

from lightning_interventions.machine_repair.learned.gates import CHECKED_CASES
from lightning_interventions.machine_repair.learned.options import ARMS
from lightning_interventions.machine_repair.learned.scoring import BATCH_SIZE
from lightning_interventions.memory import require_memory

from .config import CasesConfig, ControllerConfig

FLOAT = 4
BYTES_PER_CASE = 4000  # apart from its traces and candidates
BYTES_PER_AUDITED_CASE = 4_000_000
GATE_CANDIDATES = 8 * 5 * 8  # states, symbols and values of the gates' machines
SAVED_FLOATS = 30  # that a cycle keeps for the backward pass, for each candidate and unit of width


def require_enough_memory(config: ControllerConfig, parameters: int, is_on_cpu: bool) -> None:
    """A GPU holds the batches in its own memory, so there only the cases and the gates count."""
    sets = {"train": config.train, **config.test_sets}
    held = sum(map(_cases_bytes, sets.values())) + config.gates.deep_faults * 3 * BYTES_PER_CASE
    require_memory(held, "This number of machines", "lower train.count, unseen.count or larger.count")
    peaks = [(config.gates.audited * BYTES_PER_AUDITED_CASE, "The leak audit", "lower gates.audited")]
    # The gates keep a forward pass and the gradients of every arm at once, in double precision.
    gate_pass = CHECKED_CASES * GATE_CANDIDATES * SAVED_FLOATS * config.width * config.cycles
    peaks.append((2 * FLOAT * len(ARMS) * (gate_pass + 3 * parameters), "Checking the gates", "lower width or cycles"))
    for name, cases in sets.items():
        is_training = name == "train"
        batch = min(cases.count, config.batch_size if is_training else BATCH_SIZE)
        network = config.width * (SAVED_FLOATS * config.cycles if is_training else SAVED_FLOATS // 2)
        lattice = cases.traces * (cases.longest + 4) + 400
        advice = f"lower {'batch_size, ' * is_training}width, {name}.states or {name}.traces"
        if is_on_cpu or not is_training:  # the non-learned repairs always run on the CPU
            floats = batch * _candidates(cases) * (lattice + network * is_on_cpu)
            peaks.append((FLOAT * floats, f"A batch of the {name} machines", advice))
    needed, what, advice = max(peaks)
    require_memory(held + needed, what, advice)


def _candidates(cases: CasesConfig) -> int:
    return cases.states * (cases.actions + cases.observers) * max(cases.states, cases.answers)


def _cases_bytes(cases: CasesConfig) -> int:
    integers_per_trace = 4 + 3 * (cases.longest + 3) // 2
    return cases.count * (BYTES_PER_CASE + _candidates(cases) + 8 * cases.traces * integers_per_trace)
