"""The `nbt` command line."""
