"""A word-level LSTM of the size of Zaremba et al.'s (2014) medium model, with SmolLM2's vocabulary."""

from torch import Tensor, nn


class WordModel(nn.Module):
    def __init__(self, vocabulary: int = 49152, width: int = 650, layers: int = 2) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width, layers, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(ids))[0])
