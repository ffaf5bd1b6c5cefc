"""Loads peft adapters, such as LoRA, and merges them into their base model."""
