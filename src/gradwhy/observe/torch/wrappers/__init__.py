"""Libraries that flatten, shard, replicate or copy the weights. The report stays on the user's own parameters."""
