"""What all of the runtime stands on: tensors as views, settings, locks, and PyTorch's private names."""
