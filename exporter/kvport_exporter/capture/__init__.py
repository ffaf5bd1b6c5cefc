"""Turns a PyTorch module into a graph of `ir/`, and says for which sequence lengths that graph is the model.

Start at `tracer.py`. In the order in which a model meets them:

- `reference/` runs the untouched module on real tensors, as the judge of everything else.
- `symbolic/` has what the module is traced on: tensors without values, symbolic sizes, and the guards on those sizes.
- `readback/` answers the code when it reads a tensor into Python, by `item()`, `tolist()` or `if`.
- `operators/` has the rules that turn torch's operators into nodes. `recorder.py` applies them in one *run*.
- `control_flow/` joins several runs into one graph: both sides of a branch, and loops rolled into a `Scan`.

`trace.py` holds the result. A *table* is a tensor that does not depend on the token ids, such as a mask or RoPE's
angles. A size *escapes* when the code gets it as a concrete Python number.
"""
