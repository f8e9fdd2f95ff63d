"""Storage, the hub, devices and plug-in loading, shared by all other packages."""
