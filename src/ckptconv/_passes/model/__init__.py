"""Passes for what surrounds a checkpoint: configs, archives, and a model's other files."""
