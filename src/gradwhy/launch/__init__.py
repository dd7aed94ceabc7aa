"""The user's command as a process: checking it, supervising it, and ending all that it has started."""
