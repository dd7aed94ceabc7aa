"""The remedies for MXNet."""
