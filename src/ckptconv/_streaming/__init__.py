"""Bytes in and out: lazy sources, cast kernels, the chunked copy, and atomic outputs."""
