"""Keeping a process's evidence and history on disk while it trains."""
