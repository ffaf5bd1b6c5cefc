"""The kinds of token mixer, other than softmax attention, and the stateful operators that replace each."""
