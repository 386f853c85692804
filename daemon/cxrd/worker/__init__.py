"""Child processes that decode films, run the models and build reports, so that none of it can hang or crash the daemon.

`client`, `request_queue` and `process` run in the daemon. `__main__` and the handlers run in the child. `jobs` holds
the messages that they exchange.
"""
