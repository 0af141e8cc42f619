"""From a model's logits to a ranking: the depth, fusion and the threshold, and where `tune` stores them."""
