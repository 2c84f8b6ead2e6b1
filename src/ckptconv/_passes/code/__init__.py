"""Passes for the code that a checkpoint carries: TorchScript and torch.fx."""
