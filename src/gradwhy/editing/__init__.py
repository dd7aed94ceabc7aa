"""Changing a few characters of a Python file by its syntax tree, and leaving every other byte as it is."""
