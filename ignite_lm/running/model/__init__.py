"""From settings to a workload with its tokenizer and model. Starting a run and opening one share it."""
