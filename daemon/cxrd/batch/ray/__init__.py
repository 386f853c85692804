"""`cxrd batch --ray`: `executor` and `cluster` run on the driver, and `tasks` on the nodes."""
