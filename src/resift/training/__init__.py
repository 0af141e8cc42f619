"""Fine-tuning a re-ranker.

`fine_tuning.train` creates a `TrainingJob` and its datasets, and calls `fine_tune`. `run_training_loop` then
passes each batch of groups to `Trainer.train_step`, which gets the gradients from a `TrainingModule`.
"""
