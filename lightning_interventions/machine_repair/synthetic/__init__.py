"""Random machines, traces and repair problems, for fitting the controller, for tests and for benchmarks."""
