"""Draft an impression from findings and scores with MID-M: describe, retrieve, generate, ground."""
