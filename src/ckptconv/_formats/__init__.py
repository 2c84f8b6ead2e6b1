"""Containers: detection, a reader for each, and the writers."""
