"""Running text for pretraining: passages, token streams and blocks."""
