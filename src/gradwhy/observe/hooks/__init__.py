"""Attaching to a framework so that nothing of ours gets out: no error, no frame, and no patch that cannot be undone."""
