"""Holds what the other packages share: errors, file signatures, atomic writes, hub downloads and mapped weights.

Only `mapped` imports torch, and the runtime never imports it.
"""
