"""What makes a result repeatable: random streams, strict arithmetic and fingerprints."""
