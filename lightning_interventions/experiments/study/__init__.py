"""The intervention study: train, prune, candidate into the families, and measure."""
