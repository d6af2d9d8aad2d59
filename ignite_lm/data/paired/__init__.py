"""Sources with their targets, for fine-tuning."""
