"""Passes that undo whatever ties a checkpoint to the machine or the torch that saved it."""
