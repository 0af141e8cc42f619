"""Collections, runs, judgments, and their readers."""
