"""The example images that the demo offers. README.md has their credits."""
