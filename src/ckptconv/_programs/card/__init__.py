"""Repairs that let a program for CUDA run on MPS. They lie on a real GPU or on the stand-in."""
