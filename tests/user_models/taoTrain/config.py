"""The settings of the stand-in for TaoTrain's models."""

from enum import Enum

from pydantic import BaseModel


class Architecture(Enum):
    STATE_SPACE = "state_space"


class ModelConfig(BaseModel):
    architecture_type: Architecture = Architecture.STATE_SPACE
    vocab_size: int = 256
    hidden_dim: int = 64
    state_dim: int = 16
    num_layers: int = 4
    max_seq_length: int = 1024
