"""What is done with runs and trained models: scoring, auditing, exporting, sweeping and checking."""
