"""Scoring a film against prompt embeddings, by the method of *Beyond the Prompt*."""
