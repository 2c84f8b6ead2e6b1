"""The code in a TorchScript archive, read as text and never run."""
