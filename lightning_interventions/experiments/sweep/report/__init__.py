"""The report that compares the jobs of a sweep, for any command whose outcomes have numbers."""
