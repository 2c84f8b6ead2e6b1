"""Passes that report what no edit can fix."""
