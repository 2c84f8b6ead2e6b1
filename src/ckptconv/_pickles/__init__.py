"""Pickles as inert graphs: nothing here imports or calls what a pickle names."""
