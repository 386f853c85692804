"""One module for each kind of destination, named as the value of `kind` in [[destinations]].

A module is imported only if a destination of its kind is configured, so it may need an optional library. It defines:

- `CONFIG_MODEL`: a subclass of `cxrd.config.DestinationBase` whose `kind` is the module's name. The models of the four
  built-in kinds are defined in `cxrd.config`, so that loading a configuration imports no network library.
- `TRANSPORT_CLASS`: a subclass of `cxrd.delivery.transport.Transport`.

Adding such a module registers the kind with the configuration, the dispatcher and `cxrd doctor`.
"""
