"""The user's code: whose a file is, which line is running, and what its variables are called."""
