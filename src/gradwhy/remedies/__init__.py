"""The fixes that findings recommend, `snapshot` and `ste`, which run in the user's code and need no observer."""
