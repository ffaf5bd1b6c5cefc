"""From a module to a graph. `tracer.py` is the way in."""
