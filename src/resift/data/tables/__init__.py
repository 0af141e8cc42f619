"""Rows of named cells, from every kind of file and from objects in memory."""
