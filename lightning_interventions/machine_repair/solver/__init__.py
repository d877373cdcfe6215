"""The exact repair: local search finds repairs, and a SAT solver proves that there are no others."""
