"""Starting the observer in each process of a job, and noting how that process ends."""
