"""Text helpers that any other package may use: short phrases, and masking of credentials."""
