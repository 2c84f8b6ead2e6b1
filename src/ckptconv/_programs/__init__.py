"""Runs a program as if on a Mac, or with repairs. Converting never imports this.

Importing the package does not import torch, which reads some settings only as it loads.
"""
