"""The daemon and its command line: intake, pipeline, worker, reports, delivery and storage."""
