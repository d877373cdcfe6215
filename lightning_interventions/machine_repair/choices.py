"""What the controller offers, stated where the command line can read it without torch."""

ARMS = ("full", "shuffled", "one_step", "commutative", "unsigned", "fixed_cycle", "widened")
MAX_CYCLES = 8
LONGEST_PROBE = 32  # actions; the soft lattice's cost grows with the square of a trace's length
