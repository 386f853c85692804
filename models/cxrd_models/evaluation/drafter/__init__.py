"""Evaluate the drafter on a site's reports."""
