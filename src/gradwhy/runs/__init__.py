"""A whole run: recording a command, deciding how it ended, and reading what was recorded."""
