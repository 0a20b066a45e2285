"""The applications built on the library: the command line and the demo. Installed as `nbt_apps`."""
