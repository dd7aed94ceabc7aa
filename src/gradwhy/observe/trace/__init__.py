"""Following every op of a step, to find where a gradient stops."""
