"""Running a script many times over for `gradwhy check`, each time in a sandbox and with one thing changed."""
