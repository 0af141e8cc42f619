"""From pairs of texts to batches of token sequences."""
