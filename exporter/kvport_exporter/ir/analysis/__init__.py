"""Works out from a graph's operators what its tensors depend on, for all token ids and all lengths.

A KV cache is legal if each position's logits are fixed by the tokens up to it. They then read no later token, and not
the length either. No sample of activations takes part in showing that.

- `reads.py` gives each element of a tensor the first and the last position that it reads, by `read_rules.py`.
- `length.py` shows that a table of positions is the same at every length, and finds where the length starts to matter.
- `masks.py` shows that attention hides its later keys, without building a length × length tensor.
- `ranges.py` bounds values, `distance.py` finds tables of relative position, and `thresholds.py` finds clamps.
"""
