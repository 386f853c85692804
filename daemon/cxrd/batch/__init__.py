"""`cxrd batch`: analyses files in place, and writes results and reports to an output directory."""
