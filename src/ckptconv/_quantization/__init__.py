"""Recognises quantized layers, and says how each becomes a plain weight."""
