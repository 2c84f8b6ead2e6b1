"""Repairs, written into the program's source. It reads clues, and imports no torch."""
