"""Passes that choose what the output holds, and under which names."""
