"""Finds out how a module is called, by trying the calls that its signature allows on a few ids."""

import itertools
import re
import reprlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from kvport_models.errors import LoadError, explained
from kvport_models.own.calling import arguments
from kvport_models.own.calling.adapter import Adapter, Convention
from kvport_models.own.calling.arguments import MASK, STATE, TARGETS, Argument, Choices, FirstCall, Fixed, ones
from kvport_models.own.calling.static_cache import find_caches, set_up
from kvport_models.own.devices import OnCpu

_WAY_OUT = "Wrap it in a module whose forward(ids) returns logits [batch, length, vocabulary], for --model to name."
_BATCH, _LENGTH = 2, 3
_MAX_CALLS = 16
"""Combinations of arguments."""
_CHUNKS = (4, 8, 16, 32, 64, 128, 256, 512)
_USUAL_CONTEXT = 2048
_REPLAYED_TOKENS = 2048
_ABOUT_A_GPU = re.compile(r"(?i)cuda|device|bfloat16|half")


def adapt(
    model: nn.Module, keywords: dict[str, Any] | None = None, context: int | None = None, seen: FirstCall | None = None
) -> tuple[Adapter, list[str]]:
    """Wrap `model`, and give the notes for the user. `keywords` are passed on every call.

    `seen` is a script's own first call. The wrapper must then give the logits that this call gives.
    """
    search = _Search(model, keywords or {}, context, seen)
    with torch.no_grad(), explained(f"{type(model).__name__} fails on a few token ids", _WAY_OUT):
        convention = search.first_that_works()
        if convention is None and search.sets_up_caches():
            convention = search.first_that_works()
        if convention is None:
            raise search.failure()
        return Adapter(model, search.simplified(convention)), search.notes


@dataclass
class _Search:
    model: nn.Module
    given: dict[str, Any]
    context: int | None
    seen: FirstCall | None
    for_gpu: bool = False
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        parameters = arguments.forward_parameters(self.model).values()
        named = {p.name: p.default is p.empty for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self.only_keywords = not named and all(p.kind == p.VAR_KEYWORD for p in parameters)
        self.passed = self.seen.arguments if self.seen else {}
        self.packed = bool(self.seen and self.seen.packed)
        ids = (self.seen and self.seen.ids_name) or arguments.ids_parameter(list(named))
        first = next(iter(named), ids)
        by_name = self.packed or self.only_keywords or (ids in named and (ids != first or ids == "input_ids"))
        self.ids_name = ids if by_name else None
        passed = dict.fromkeys(self.passed, self.packed)
        self.others = {name: must for name, must in (passed if self.packed else passed | named).items() if name != ids}
        """Whether each other parameter is required."""
        self.state_name = next((name for name in self.others if STATE.fullmatch(name) and self._is_used(name)), None)
        self.tables = [module for module in self.model.modules() if isinstance(module, nn.Embedding)]

    def first_that_works(self) -> Convention | None:
        doubtful, settled = None, None
        for convention in self._conventions():
            shape = (convention.layout, convention.chunk)
            if settled not in (None, shape) or (fitted := self._fitted(convention)) is None:
                continue
            settled = shape  # The model takes ids like this. That another shape runs too would be an accident.
            if self._looks_hidden(fitted):
                doubtful = doubtful or fitted
            elif self._agrees_with_script(fitted):
                return fitted
        if doubtful and self.seen:
            self.problems.insert(0, "returns hidden states, and holds no head that makes logits of them")
            return None
        return doubtful

    def sets_up_caches(self) -> bool:
        with OnCpu(widen=True):
            return set_up(self.model, self.context or _USUAL_CONTEXT)

    def failure(self) -> LoadError:
        name = type(self.model).__name__
        needed = [other for other, must in self.others.items() if must and not TARGETS.fullmatch(other)]
        needs = f"{name}.forward needs {', '.join(needed)} beside the ids. " * bool(needed)
        problem = f"{name} {self.problems[0]}. " if self.problems else ""
        script = "" if self.seen else " Or show how it is called, with --script FILE.py."
        return LoadError(f"{needs}{problem}{_WAY_OUT}{script}")

    def simplified(self, convention: Convention) -> Convention:
        """Without a loop over positions or a cache of the model's own, where the logits stay the same."""
        if kept := [name for name, make in convention.keywords.items() if self._is_the_scripts(name, make)]:
            shown = ", ".join(f"{name}={reprlib.repr(self.passed[name])}" for name in kept)
            self.notes.append(f"Every forward pass gets what the script passed: {shown}.")
        if convention.head:
            self.notes.append(f"The forward pass ends before the head, so the layer {convention.head} was applied.")
        if convention.layout == "steps":
            simpler = replace(convention, layout="steps_at_once")
            return simpler if self._same(convention, simpler) else convention
        ids = _some_ids(1, 5 if convention.chunk == 1 else convention.chunk)

        def find() -> Any:
            return find_caches(self.model, lambda: Adapter(self.model, convention)(ids), *ids.shape)

        if not (caches := find() if (self.context or _USUAL_CONTEXT) > ids.shape[1] else ()):
            return convention
        if caches[0].capacity < (self.context or 0) and self.sets_up_caches():  # A script sizes it for one prompt.
            caches = find()
        simpler = replace(convention, caches=caches)
        return simpler if self._same(convention, simpler) else convention

    def _conventions(self) -> Iterator[Convention]:
        """The likeliest first."""
        options = [self._choices(name, required) for name, required in self.others.items()]
        calls = []
        for values in itertools.islice(itertools.product(*options), _MAX_CALLS):
            keywords = {name: value for name, value in zip(self.others, values, strict=True) if value}
            if self.only_keywords and not self.seen:
                keywords |= {"labels": Fixed(None), "attention_mask": ones}
            keywords |= {name: Fixed(value) for name, value in self.given.items()}
            calls.append(Convention(keywords, self.ids_name, self.packed))
        sources: Any = ("returned", "in_loss", "in_loss_unshifted")
        plain = [replace(call, logits=source) for call in calls for source in sources]
        for call in calls:
            for layout in ("batch_first", "length_first"):
                yield from (replace(call, layout=layout, logits=source) for source in sources)
        if state := self.state_name:
            shapes = ((-1,), (-1, 1), (1, -1))
            yield from (replace(one, layout="steps", state_name=state, step_shape=s) for one in calls for s in shapes)
            return  # Ids [length] would pass for a batch of single positions.
        yield from (replace(call, layout="one_sequence") for call in plain)
        limit = self.context or _USUAL_CONTEXT
        for chunk in sorted({*(size for size in _CHUNKS if size < limit), *[limit] * bool(self.context)}):
            yield from (
                replace(call, chunk=chunk, layout=one) for one in ("batch_first", "one_sequence") for call in plain[:6]
            )

    def _is_the_scripts(self, name: str, make: Argument) -> bool:
        return isinstance(make, Fixed) and make.value is self.passed.get(name) and make.value is not None

    def _is_used(self, name: str) -> bool:
        return self.others[name] or self.passed.get(name) is not None

    def _choices(self, name: str, required: bool) -> Choices:
        if name in self.given:
            return [None]
        if name == "attention_mask" and not (isinstance(seen := self.passed.get(name), Tensor) and seen.ndim > 2):
            return [ones] if required else [ones, None] if self.ids_name else [None, ones]
        return arguments.choices(self.model, name, required, self.passed.get(name))

    def _fitted(self, convention: Convention) -> Convention | None:
        """Learn from trial calls which output is the logits, and which of its axes is which. None if the call fails."""
        for batch in (1,) if convention.layout == "one_sequence" else (_BATCH, 1):
            ids = torch.zeros(batch, max(_LENGTH, convention.chunk), dtype=torch.long)
            try:
                return self._fit(replace(convention, for_gpu=self.for_gpu), ids)
            except _Unfit as unfit:
                self.problems.append(str(unfit))
                return None
            except Exception as error:  # The model's own code may raise anything.
                if not self.for_gpu and _ABOUT_A_GPU.search(str(error)):
                    self.for_gpu = True
                    return self._fitted(convention)
                cause = f"{type(error).__name__}: {str(error).strip()[:500]}".rstrip(": .")
                self.problems.append(f"fails on token ids of shape {list(ids.shape)} ({cause})")
        return None

    def _fit(self, convention: Convention, ids: Tensor) -> Convention:
        outputs = Adapter(self.model, convention).outputs(ids)
        sizes = {table.num_embeddings for table in self.tables}
        shape = ids.T.shape if convention.layout == "length_first" else ids.shape
        layouts = {index: _axes(output.shape, *shape) for index, output in enumerate(outputs)}
        fitting = [index for index, axes in layouts.items() if axes is not None]
        if not fitting:
            raise _Unfit(f"returns no logits for ids of shape {list(ids.shape)}")

        def rank(index: int) -> tuple[bool, int]:
            """A recurrent state has the shape of the last position's logits."""
            output = outputs[index]
            return output.shape[:-1].numel() == ids.numel(), output.ndim

        widths = {index: outputs[index].shape[(layouts[index] or (-1,))[-1]] for index in fitting}
        best = max([index for index in fitting if widths[index] in sizes] or fitting, key=rank)
        convention = replace(convention, output=best, axes=layouts[best] or None)
        if convention.layout == "batch_first" and _reads_columns(Adapter(self.model, convention), ids):
            convention = replace(convention, layout="length_first")
        convention = replace(convention, head=self._unused_head(convention, ids))
        if convention.chunk > 1 or any(MASK.fullmatch(name) and self._is_used(name) for name in self.others):
            _require_causal(Adapter(self.model, convention), ids)
        if self.state_name or convention.layout != "batch_first":
            _require_memory(Adapter(self.model, convention), ids)
        return convention

    def _unused_head(self, convention: Convention, ids: Tensor) -> str | None:
        """A linear layer from the output's width to the vocabulary that the pass never reads, as a fused loss does."""
        sizes = {table.num_embeddings for table in self.tables}
        width = Adapter(self.model, convention)(ids).shape[-1]
        heads = {
            name: module
            for name, module in self.model.named_modules()
            if isinstance(module, nn.Linear) and module.weight.shape[1] == width and len(module.weight) in sizes
        }
        if width in sizes or not heads:
            return None
        called: set[nn.Module] = set()
        with ExitStack() as hooks:
            for head in heads.values():
                hooks.enter_context(head.register_forward_pre_hook(lambda module, args: called.add(module)))
            Adapter(self.model, convention)(ids)
        unused = [name for name, head in heads.items() if head not in called]
        return unused[0] if len(unused) == 1 else None

    def _looks_hidden(self, convention: Convention) -> bool:
        width = Adapter(self.model, convention)(torch.zeros(1, _LENGTH, dtype=torch.long)).shape[-1]
        sizes = {table.num_embeddings for table in self.tables}
        return width not in sizes and any(width == table.embedding_dim for table in self.tables)

    def _agrees_with_script(self, convention: Convention) -> bool:
        """Repeat the script's own call, with the tensors and objects that the convention leaves out or makes anew."""
        replaced = {
            name: value
            for name, value in self.passed.items()
            if name in self.others
            and value is not None
            and not isinstance(value, bool | str)
            and name not in self.given
            if not TARGETS.fullmatch(name) and not (name == "attention_mask" and getattr(value, "ndim", 0) == 2)
        }
        if not replaced or self.seen is None or convention.layout == "steps":
            return True
        ids = self.passed[str(self.seen.ids_name)].long()
        if ids.numel() > _REPLAYED_TOKENS and convention.layout == "batch_first":
            batched = [
                name for name, v in replaced.items() if isinstance(v, Tensor) and v.ndim > 1 and len(v) == len(ids)
            ]
            ids, replaced = ids[:1], replaced | {name: replaced[name][:1] for name in batched}
        ids = ids.T if convention.layout == "length_first" and ids.ndim == 2 else torch.atleast_2d(ids)
        keywords = convention.keywords | {name: Fixed(value) for name, value in replaced.items()}
        try:
            with torch.inference_mode():  # The call may write to a cache that was made in that mode.
                expected = Adapter(self.model, replace(convention, keywords=keywords))(ids)
        except Exception:  # Such as a cache object that was made for a GPU.
            self.notes.append(
                f"The script's own call, with {', '.join(replaced)}, could not be repeated for comparison."
            )
            return True
        with suppress(Exception):
            if _close(Adapter(self.model, convention)(ids)[:, -expected.shape[1] :], expected, 1e-3):
                return True
        self.problems.insert(0, f"gives other logits without the {', '.join(replaced)} that the script passes")
        return False

    def _same(self, convention: Convention, simpler: Convention) -> bool:
        """On single sequences, which is all that the first may take, and on a batch of them."""
        first, second = Adapter(self.model, convention), Adapter(self.model, simpler)
        longest = min([23, self.context or 23, *(cache.capacity for cache in simpler.caches)])
        try:
            width = first(_some_ids(1, 2)).shape[-1]
            batches = [_some_ids(3, length, width) for length in (longest, 1, 2)]
            return all(_close(second(ids), torch.cat([first(one[None]) for one in ids]), 1e-5) for ids in batches)
        except Exception:  # The model's own code may raise anything.
            return False


class _Unfit(Exception):
    """A call ran, and gave something else than logits."""


def _axes(shape: torch.Size, first: int, second: int) -> tuple[int, ...] | None:
    """How to permute logits for ids [first, second]: () if there is no need, and None if they cannot be logits."""
    if len(shape) == 2:
        return () if shape[0] in (first, first * second) else None
    for axes in ((0, 1, 2), (1, 0, 2), (0, 2, 1)):
        if shape[axes[0]] == first and shape[axes[1]] in (1, second):
            return () if axes == (0, 1, 2) else axes
    return None


def _reads_columns(adapter: Adapter, ids: Tensor) -> bool:
    """Whether the first id reaches the next sequence and not its own, as in a model that expects [length, batch]."""
    changed = ids.clone()
    changed[0, 0] = 1
    before, after = adapter(ids).clone(), adapter(changed)
    if before.shape[1] != ids.shape[1] or len(ids) == 1:
        return False
    return torch.equal(before[0, 1:], after[0, 1:]) and not torch.equal(before[1, 0], after[1, 0])


def _require_causal(adapter: Adapter, ids: Tensor) -> None:
    """A mask of the wrong form may hide nothing, or everything. And padding must not reach the text before it."""
    changed = ids.clone()
    changed[:, 1:] = 1
    before, after = adapter(ids).clone(), adapter(changed)
    if not before.isfinite().any(-1).all() or (before.shape[1] > 1 and not _close(after[:, 0], before[:, 0], 1e-5)):
        raise _Unfit("lets a position see later ones, with the mask or the padding that it needs")


def _require_memory(adapter: Adapter, ids: Tensor) -> None:
    """A model that takes one position a call may run on a whole text, and take it for a batch."""
    changed = ids.clone()
    changed[:, 0] = 1
    if torch.equal(adapter(ids)[:, -1].clone(), adapter(changed)[:, -1]):
        raise _Unfit("carries nothing from one position to the next")


def _some_ids(batch: int, length: int, width: int = 2) -> Tensor:
    return torch.randint(width, (batch, length), generator=torch.Generator().manual_seed(length))


def _close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    limit = tolerance * float(expected.nan_to_num(0, 0, 0).abs().max())
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=0, atol=limit)
