"""Edits to a checkpoint's description. A pass never opens a file or reads tensor data."""
