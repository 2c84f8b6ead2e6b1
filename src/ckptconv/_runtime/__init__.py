"""The only code that imports torch: `load` and --verify."""
