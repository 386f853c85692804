"""The bundle: an immutable directory that holds a scorer, a drafter and a manifest of their files."""
