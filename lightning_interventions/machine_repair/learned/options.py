"""The controller's arms and limits, apart from the code that imports torch so that a config is checked quickly."""

ARMS = ("full", "shuffled", "one_step", "commutative", "unsigned", "fixed_cycle", "widened")
MAX_CYCLES = 8
MAX_TRACE_ACTIONS = 32  # actions; the soft lattice's cost grows with the square of a trace's length
