"""The subcommands of `gradwhy`, each a module whose `add_to` declares its arguments and the function to run."""
