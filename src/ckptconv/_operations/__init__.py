"""Each command from start to finish. `steps` has the sequence that they share."""
