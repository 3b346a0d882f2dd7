"""Measures podrun beside its peers. `bench/compare.py` is the command."""
