"""One module a subcommand. Each has `add_to`, which declares it, and sets `command` to a function that runs it."""
