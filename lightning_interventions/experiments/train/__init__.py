"""`interventions train`: one training run."""
