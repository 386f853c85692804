"""Finds chest studies in an archive and writes them to a directory, for `cxrd retrieve`."""
