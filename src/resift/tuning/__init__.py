"""`resift tune`: selecting a model and its ranking settings within a latency budget."""
