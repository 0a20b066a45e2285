"""The individual benchmarks of eval/speed.py. The keys that they return are the keys of its report."""
