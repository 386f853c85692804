"""Training of the starter's image tower on public films. docs/export.md has the command and the model card."""
