"""Devices, distributed processes and inference backends."""
