"""Holds the rules that record torch's operators as nodes. `registry.py` says how to add one."""
