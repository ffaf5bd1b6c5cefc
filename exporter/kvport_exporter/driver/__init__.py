"""Runs an export: `pipeline` has the steps, `float_file` tries the `plans`, and `candidate` lists the passes."""
