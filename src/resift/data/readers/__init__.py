"""One reader per published collection format. Each returns `Splits`."""
