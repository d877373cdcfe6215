"""Reads the machines and traces that users bring, and writes a machine back in the form that it came in."""
