"""A Mac, pretended on the CPU."""
