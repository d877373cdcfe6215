"""How far apart two processes are: exact distances, bounds and budgets."""
