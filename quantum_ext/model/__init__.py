"""Networks, constant or changing in time, and the classical chain that they reduce to."""
