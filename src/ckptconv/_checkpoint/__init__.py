"""What a checkpoint holds, whatever its container: tensors, modules, and their paths."""
