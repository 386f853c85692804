"""Restrict a draft to what its sources support: the findings, or the image scores."""
