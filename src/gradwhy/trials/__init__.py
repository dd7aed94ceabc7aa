"""Running a script many times over for `check` and `fix`, each time in a sandbox and with one thing changed."""
