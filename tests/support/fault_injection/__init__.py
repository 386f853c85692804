"""Run the real daemon under seeded faults, and check what its senders were told against what its destinations received.

`scenario` generates the faults and the `traffic`, whose bytes `payloads` builds. `runner` applies them through
`fake_senders`, `fake_destinations`, `disk` and `supervisor`, and collects the `results`. `invariants` checks those,
partly against a `fresh_run` on the inputs that survive all corrections.
"""
