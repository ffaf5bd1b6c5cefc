"""Adds a cache to a traced graph, which computes a whole text at once.

`mixing` finds where positions meet. `states` replaces each such region but attention with a stateful operator from
`mixers/`. `kv_cache` then gives attention its past keys and values, and `tables` cuts masks and RoPE tables to the new
positions. Each raises Unsupported where it cannot prove the result equal to the original.
"""
