"""The remedies for PyTorch."""
