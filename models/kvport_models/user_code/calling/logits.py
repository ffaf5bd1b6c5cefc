"""Decides which output of a working call is the logits, by evidence, or else refuses."""

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import TypeVar

import torch
from torch import Tensor, nn

from kvport_common.errors import KvportError, Remedy, listed
from kvport_models.options import LoadOptions
from kvport_models.user_code.calling.arguments import FirstCall, targets_like_ids
from kvport_models.user_code.calling.dataflow import Dataflow
from kvport_models.user_code.calling.outputs import LOGARITHM, OutputUse, close, head, is_probabilities, is_vocabulary
from kvport_models.user_code.calling.wrapper import Convention, Wrapper

M = TypeVar("M", bound=nn.Module)
_TAKE_LOGITS = ("cross_entropy", "softmax", "log_softmax")


class NoLogits(Exception):
    """A call ran, and gave something else than logits."""


@dataclass(frozen=True)
class LogitsChoice:
    """A complete convention, with the report's sentence on why its output is the logits."""

    convention: Convention
    evidence: str
    is_last_resort: bool = False
    """It holds only if no other call of the model gives logits."""


def choose(
    model: nn.Module, convention: Convention, ids: Tensor, seen: FirstCall | None, options: LoadOptions
) -> LogitsChoice:
    """Complete `convention` with the output, its axes, and what is still to be applied to it."""
    return _Outputs(model, convention, ids, options).choice(seen.uses if seen else ())


class _Outputs:
    """The outputs of one trial call that have the shape of logits."""

    def __init__(self, model: nn.Module, convention: Convention, ids: Tensor, options: LoadOptions) -> None:
        self.model, self.convention, self.ids, self.options = model, convention, ids, options
        self.name = f"{type(model).__name__}.forward"
        with Dataflow(model, ids) as self.dataflow:
            self.all = Wrapper(model, convention).outputs(ids, to_the_end=True)
        shape = ids.T.shape if convention.layout == "length_first" else ids.shape
        self.axes = {key: axes for key, output in self.all.items() if (axes := _axes(output.shape, *shape)) is not None}
        if not self.axes:
            raise NoLogits(f"returns no logits for ids of shape {list(ids.shape)}")
        every = {(table.num_embeddings, table.embedding_dim) for table in _modules(model, nn.Embedding).values()}
        self.tables = self.dataflow.tables or every
        self.sizes = {convention.one_hot} if convention.one_hot else {size for size, _ in self.tables}

    def choice(self, uses: tuple[OutputUse, ...]) -> LogitsChoice:
        if self.convention.logits != "returned":
            key = self._likeliest(list(self.axes))[0]
            self._require_reach(key, f"the tensor that enters the loss in {self.name}")
            return self._chosen(key, f"the tensor that enters the loss in {self.name}")
        uses = tuple(use for use in uses if not self.sizes or is_vocabulary(use.width, self.sizes))
        if named := self.options.logits:
            if named not in self.axes:
                message = f"--logits {named}: the outputs of {self.name} that could be logits are {self._shown()}."
                raise KvportError(message, Remedy(logits="KEY"))
            uses = tuple(use for use in uses if use.key == named)
        if use := self._script_use(uses):
            return self._as_used(use)
        if named or "logits" in self.axes:
            evidence = f"output {named}, which --logits names" if named else "the output that is named logits"
            return self._chosen(named or "logits", evidence)
        return self._by_width()

    def _script_use(self, uses: tuple[OutputUse, ...]) -> OutputUse | None:
        """Return the script's use of the one output that it treats as logits.

        A model may return more in training than in eval mode, and positions in the result then mean nothing here.
        """
        uses = tuple(use for use in uses if use.is_loss) or uses
        if len({use.key for use in uses}) > 1:
            uses = tuple(use for use in uses if use.targets is not None)
        if len({use.key for use in uses}) != 1:
            return None
        use = min(uses, key=lambda use: use.function not in _TAKE_LOGITS)  # It may first log `logits.abs().max()`.
        if use.key in self.axes and (use.keys == self.all.keys() or not use.key[0].isdigit()):
            return use
        if use.ops and len(self.axes) == 1:
            return replace(use, key=next(iter(self.axes)))
        if use.ops:
            raise NoLogits("returns other outputs than in the script's call")
        return None

    def _as_used(self, use: OutputUse) -> LogitsChoice:
        taker = "its loss" if use.is_loss else use.function
        if unknown := [op.description for op in use.ops if op.apply is None]:
            raise KvportError(
                f"On the way from {self.name} to {taker}, the script applies {unknown[0]} with a tensor that the "
                "model does not hold. Put both in a module whose forward(ids) returns the logits, for --model to name.",
                Remedy(model="FILE.py:Name"),
            )
        after = f", after {', '.join(op.description for op in use.ops)}" if use.ops else ""
        evidence = f"{self._called(use.key)}, which the script passes on to {taker}{after}"
        convention = replace(self._convention(use.key), ops=use.ops)
        if use.function in _TAKE_LOGITS:
            return LogitsChoice(convention, f"The logits are {evidence}.")
        return self._as_logits(convention, evidence)

    def _by_width(self) -> LogitsChoice:
        wide = [key for key in self.axes if self._width(key) in self.sizes]
        hidden = {width for _, width in self.tables}
        wide = wide or [key for key in self.axes if self._width(key) not in hidden and self._is_near(key)]
        if not wide and self.sizes:
            return self._with_head()
        keys = self._distinct(self._likeliest(wide or list(self.axes)))
        # Where the width does not tell logits from hidden states, the weights that reach them do.
        could_be_hidden = not wide or self._width(keys[0]) in hidden
        if could_be_hidden:
            keys = [key for key in keys if not self._not_ignored(self.dataflow.missing_from(self.all[key]))] or keys[:1]
        if len(keys) > 1:
            raise KvportError(
                f"{self.name} returns several tensors that could be the logits: {self._shown(keys)}. Name the one "
                "that predicts the next token with --logits KEY.",
                Remedy(logits="KEY"),
            )
        called = self._called(keys[0])
        if could_be_hidden or targets_like_ids in self.convention.keywords.values():
            heads = [name for name in self.dataflow.unread() if self.dataflow.weights[name].ndim == 2]
            self._require_reach(keys[0], called, heads if could_be_hidden and wide else [])
            return self._chosen(keys[0], f"{called}, which every weight of the pass reaches")
        return self._chosen(keys[0], f"{called}, the only output as wide as the vocabulary")

    def _with_head(self) -> LogitsChoice:
        """Apply the head to the last hidden state, as a trainer with a fused loss does itself."""
        keys = self._likeliest(list(self.axes))
        key = min(keys, key=lambda key: len(self.dataflow.missing_from(self.all[key])))
        unread = self.dataflow.unread()
        heads = [
            name
            for name, layer in _modules(self.model, nn.Linear).items()
            if layer.weight.shape[1] == self._width(key) and is_vocabulary(len(layer.weight), self.sizes)
            if f"{name}.weight" in unread or any(layer.weight is table.weight for table in self._embeddings)
        ]
        if len(heads) != 1:
            if self._width(key) in {width for _, width in self.tables} or heads:
                raise NoLogits("returns hidden states, and holds no one head that makes logits of them")
            self._require_reach(key, self._called(key), unread)
            return replace(self._chosen(key, f"{self._called(key)}, which every weight reaches"), is_last_resort=True)
        what = f"the layer {heads[0]} applied to {self._called(key)}"
        self._require_reach(key, what, [name for name in unread if not name.startswith(f"{heads[0]}.")])
        convention = replace(self._convention(key), ops=(head(heads[0]),))
        return LogitsChoice(convention, f"The logits are {what}: every weight reaches them.", is_last_resort=True)

    @property
    def _embeddings(self) -> list[nn.Embedding]:
        return list(_modules(self.model, nn.Embedding).values())

    def _require_reach(self, key: str, what: str, also: list[str] | None = None) -> None:
        if missing := self._not_ignored([*self.dataflow.missing_from(self.all[key]), *(also or [])]):
            raise KvportError(
                f"The only candidate for the logits is {what}, and these weights have no part in it: "
                f"{listed(missing, 4)}. Let a script that uses the logits show them, with --script FILE.py, or wrap "
                "the model in a module that returns them. If the weights serve only training, give --ignore-key GLOB.",
                Remedy(model="FILE.py:Name") if self.options.script else Remedy(script="SCRIPT.py"),
            )

    def _not_ignored(self, names: list[str]) -> list[str]:
        return [name for name in names if not any(fnmatchcase(name, glob) for glob in self.options.ignore_key)]

    def _chosen(self, key: str, evidence: str) -> LogitsChoice:
        return self._as_logits(self._convention(key), evidence)

    def _as_logits(self, convention: Convention, evidence: str) -> LogitsChoice:
        if is_probabilities(Wrapper(self.model, convention)(self.ids)):
            convention = replace(convention, ops=(*convention.ops, LOGARITHM))
            evidence = f"the logarithm of {evidence}: it holds probabilities"
        return LogitsChoice(convention, f"The logits are {evidence}.")

    def _likeliest(self, keys: list[str]) -> list[str]:
        """Prefer the outputs that score every position. A recurrent state has the shape of one position's logits."""
        ranks = {
            key: (self.all[key].numel() == self.ids.numel() * self._width(key), self.all[key].ndim) for key in keys
        }
        if self.convention.logits != "returned":
            return sorted(keys, key=ranks.__getitem__, reverse=True)
        return [key for key in keys if ranks[key][0]] or [key for key in keys if ranks[key] == max(ranks.values())]

    def _distinct(self, keys: list[str]) -> list[str]:
        """Keep one output for each distribution: a model may return its logits, and their softmax too."""
        found: dict[str, Tensor] = {}
        for key in sorted(keys, key=lambda key: is_probabilities(self.all[key])):
            values = self.all[key].permute(self.axes[key]) if self.axes[key] else self.all[key]
            chances = (values if is_probabilities(values) else values.softmax(-1)).flatten(0, -2)
            if not any(close(chances, other, 1e-5) for other in found.values()):
                found[key] = chances
        return list(found)

    def _convention(self, key: str) -> Convention:
        return replace(self.convention, output=key, axes=self.axes[key] or None)

    def _width(self, key: str) -> int:
        return self.all[key].shape[(self.axes[key] or (-1,))[-1]]

    def _is_near(self, key: str) -> bool:
        return is_vocabulary(self._width(key), self.sizes)

    def _called(self, key: str) -> str:
        return f"output {key} of {self.name}" if len(self.all) > 1 else f"what {self.name} returns"

    def _shown(self, keys: list[str] | None = None) -> str:
        return listed([f"{key} of shape {list(self.all[key].shape)}" for key in keys or self.axes])


def _modules(model: nn.Module, kind: type[M]) -> dict[str, M]:
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}


def _axes(shape: torch.Size, first: int, second: int) -> tuple[int, ...] | None:
    """Return how to permute logits for ids [first, second]: () if there is no need, None if they cannot be logits."""
    if len(shape) == 2:
        return () if shape[0] in (first, first * second) else None
    for axes in ((0, 1, 2), (1, 0, 2), (0, 2, 1)):
        if shape[axes[0]] == first and shape[axes[1]] in (1, second):
            return () if axes == (0, 1, 2) else axes
    return None
