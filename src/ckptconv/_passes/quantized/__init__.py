"""Passes that find quantized layers, make them plain, and mend the configs that describe them."""
