"""Using a trained model: opening it, generating and scoring."""
