"""Opening a trained model and asking it, and the objects that Python gives in place of files."""
