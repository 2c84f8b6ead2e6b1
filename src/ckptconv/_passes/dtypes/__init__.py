"""Passes that choose each tensor's dtype, and report what the casts lost."""
