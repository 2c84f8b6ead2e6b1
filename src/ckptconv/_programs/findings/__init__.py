"""What went wrong in a program, and on which of its lines. Nothing here imports torch."""
