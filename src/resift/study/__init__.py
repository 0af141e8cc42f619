"""Studies: training several configurations over seeds and folds, and testing their differences."""
