"""The cascade: stopping a candidate at an early layer if a linear probe puts it far from the top k."""
