"""Stock transformers models: loading them, building them from scratch, adapting them, generating."""
