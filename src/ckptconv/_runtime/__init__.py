"""The calls to torch behind `load` and --verify."""
