"""Building, loading and exporting stock transformers models, and the losses computed on them."""
