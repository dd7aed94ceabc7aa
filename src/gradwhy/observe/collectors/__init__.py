"""Each writes one topic of the evidence, from what the loop tells it."""
