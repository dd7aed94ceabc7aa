"""A file for each link between a parameter and its update. A rule is a pure function from a `Context` to findings."""
