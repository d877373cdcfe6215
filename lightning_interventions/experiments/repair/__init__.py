"""`interventions repair`: a finite machine, repaired from traces."""
