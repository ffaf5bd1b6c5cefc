"""Finds out how a module is called, by trying the calls that its signature allows on a few ids."""

import itertools
import re
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kvport_common.errors import KvportError, Remedy, explained
from kvport_models.options import LoadOptions
from kvport_models.user_code.calling import arguments
from kvport_models.user_code.calling.arguments import MASK, STATE, TARGETS, Choices, FirstCall, Fixed, Fresh, ones
from kvport_models.user_code.calling.logits import LogitsChoice, NoLogits, choose
from kvport_models.user_code.calling.outputs import close
from kvport_models.user_code.calling.simplifying import USUAL_CONTEXT, reference_model, sets_up_caches, simplified
from kvport_models.user_code.calling.wrapper import Convention, Wrapper

_WAY_OUT = "Wrap it in a module whose forward(ids) returns logits [batch, length, vocabulary], for --model to name."
_BATCH, _LENGTH = 2, 3
_MAX_CALLS = 48
"""The most combinations of arguments that are tried."""
_CHUNKS = (4, 8, 16, 32, 64, 128, 256, 512)
_CALLS_IN_CHUNKS = 5
_REPLAYED_TOKENS = 2048
_INPUT_WIDTHS = {nn.Linear: "in_features", nn.RNNBase: "input_size", nn.RNNCellBase: "input_size"}
_NOT_FOR_INFERENCE = re.compile(r"cache|^(is_)?train")


class Wrapped(NamedTuple):
    """The wrapper to trace, the reference model if the wrapper is simplified, and the report's evidence."""

    wrapper: Wrapper
    unsimplified: nn.Module | None
    evidence: list[str]


def wrap(
    model: nn.Module, keywords: dict[str, Any], context: int | None, seen: FirstCall | None, options: LoadOptions
) -> Wrapped:
    """Wrap `model` so that it takes ids and gives logits. `keywords` are passed on every call.

    `seen` is a script's own first call. The wrapper must then give the logits that this call gives.
    """
    search = _Search(model, keywords, context, seen, options)
    with (
        torch.no_grad(),
        explained(
            f"{type(model).__name__} fails on a few token ids",
            _WAY_OUT,
            Remedy(model="FILE.py:Name") if seen else Remedy(script="SCRIPT.py"),
        ),
    ):
        choice = search.first_that_works()
        if choice is None and sets_up_caches(model, context):
            choice = search.first_that_works()
        if choice is None and not seen and (width := _one_hot_width(model)):
            search.one_hot = width
            choice = search.first_that_works()
        if choice is None:
            raise search.failure()
        simpler = simplified(model, choice.convention, context)
        evidence = [choice.evidence, *search.about_arguments(choice.convention)]
        return Wrapped(Wrapper(model, simpler), reference_model(model, choice.convention, simpler), evidence)


@dataclass
class _Search:
    model: nn.Module
    given: dict[str, Any]
    context: int | None
    seen: FirstCall | None
    options: LoadOptions
    problems: list[str] = field(default_factory=list)
    refusal: KvportError | None = None
    """Why the first call that ran has no output with evidence for it."""
    repeated: list[str] = field(default_factory=list)
    """The script's arguments with which its call was repeated."""

    def __post_init__(self) -> None:
        parameters = arguments.forward_parameters(self.model).values()
        named = {p.name: p.default is p.empty for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        self.only_keywords = not named and all(p.kind == p.VAR_KEYWORD for p in parameters)
        self.passed = self.seen.arguments if self.seen else {}
        self.packed = bool(self.seen and self.seen.packed)
        self.one_hot = self.seen.one_hot if self.seen else 0
        ids = (self.seen and self.seen.ids_name) or arguments.ids_parameter(list(named))
        first = next(iter(named), ids)
        by_name = self.packed or self.only_keywords or (ids in named and (ids != first or ids == "input_ids"))
        self.ids_name = ids if by_name else None
        passed = dict.fromkeys(self.passed, self.packed)
        self.others = {name: must for name, must in (passed if self.packed else passed | named).items() if name != ids}
        """Whether each other parameter is required."""
        self.state_name = next((name for name in self.others if STATE.fullmatch(name) and self._is_used(name)), None)

    def first_that_works(self) -> LogitsChoice | None:
        """Return the first convention that gives logits, and agrees with the script's own call."""
        last_resort, settled = None, None
        for convention in self._conventions():
            shape = (convention.layout, convention.chunk)
            if settled not in (None, shape):
                continue
            try:
                choice = self._fitted(convention)
            except KvportError as refusal:
                self.refusal, settled = self.refusal or refusal, shape
                if refusal.remedy and "logits" in refusal.remedy.options and self.options.logits:
                    return None
                continue
            if choice is None:
                continue
            settled = shape  # The model takes ids like this. That another shape runs too would be an accident.
            if not (choice.is_last_resort and last_resort) and self._agrees_with_script(choice.convention):
                if not choice.is_last_resort:
                    return choice
                last_resort = choice
        return last_resort

    def failure(self) -> KvportError:
        """Return the error that best says why no convention worked."""
        if self.refusal:
            return self.refusal
        name = type(self.model).__name__
        needed = [other for other, must in self.others.items() if must and not TARGETS.fullmatch(other)]
        needs = f"{name}.forward needs {', '.join(needed)} beside the ids. " if needed else ""
        problem = f"{name} {self.problems[0]}. " if self.problems else ""
        if self.seen:
            return KvportError(f"{needs}{problem}{_WAY_OUT}", Remedy(model="FILE.py:Name"))
        script = "Or show how it is called, with --script FILE.py."
        return KvportError(f"{needs}{problem}{_WAY_OUT} {script}", Remedy(script="SCRIPT.py"))

    def about_arguments(self, convention: Convention) -> list[str]:
        """Return the evidence for the arguments beside the ids."""
        kept = [
            name
            for name, make in convention.keywords.items()
            if isinstance(make, Fixed | Fresh) and name in self.passed and make.value is self.passed[name]
        ]
        shown = ", ".join(f"{name}={reprlib.repr(self.passed[name])}" for name in kept if self.passed[name] is not None)
        made = [name for name in self.repeated if name not in kept]
        by_name = [n for n in convention.keywords if n not in self.passed | self.given and not TARGETS.fullmatch(n)]
        why = "as in the script's call" if self.seen else "which its first layer takes and its logits match"
        sentences = {
            f"The forward pass gets one-hot vectors of width {self.one_hot:,}, {why}.": self.one_hot,
            f"Every forward pass gets what the script passed: {shown}.": shown,
            f"The script's call gives the same logits with its own {', '.join(made)} as with what kvport passes.": made,
            f"By the names in its signature, the forward pass gets {', '.join(by_name)} for one whole text.": by_name,
        }
        return [sentence for sentence, applies in sentences.items() if applies]

    def _conventions(self) -> Iterator[Convention]:
        """Yield the conventions to try, the likeliest first."""
        options = [self._choices(name, required) for name, required in self.others.items()]
        picks = itertools.islice(itertools.product(*(range(len(choices)) for choices in options)), 1 << 14)
        calls = []
        for pick in sorted(picks, key=sum)[:_MAX_CALLS]:
            values = (choices[index] for choices, index in zip(options, pick, strict=True))
            keywords = {name: value for name, value in zip(self.others, values, strict=True) if value}
            if self.only_keywords and not self.seen:
                keywords |= {"labels": Fixed(None), "attention_mask": ones}
            keywords |= {name: Fixed(value) for name, value in self.given.items()}
            calls.append(Convention(keywords, self.ids_name, self.packed, self.one_hot))
        sources: Any = ("returned", "in_loss", "in_loss_unshifted")
        plain = [replace(call, logits=source) for call in calls for source in sources]
        for call in calls:
            for layout in ("batch_first", "length_first"):
                yield from (replace(call, layout=layout, logits=source) for source in sources)
        if state := self.state_name:
            shapes = ((-1,), (-1, 1), (1, -1))
            yield from (
                replace(one, layout="token_by_token", state_name=state, token_shape=s) for one in calls for s in shapes
            )
            return  # Ids [length] would pass for a batch of single positions.
        yield from (replace(call, layout="one_sequence") for call in plain)
        limit = self.context or USUAL_CONTEXT
        # A model may take only texts of its whole context, or of the length that its script trains on.
        whole = {self.context or 0, *(self.seen.ids.shape if self.seen and self.seen.ids is not None else ())}
        for chunk in sorted({*(size for size in _CHUNKS if size < limit), *(n for n in whole if _LENGTH < n <= limit)}):
            likeliest = plain[: _CALLS_IN_CHUNKS * len(sources)]
            yield from (replace(call, chunk=chunk) for call in likeliest)
            yield from (replace(call, chunk=chunk, layout="one_sequence") for call in likeliest)

    def _is_used(self, name: str) -> bool:
        return self.others[name] or self.passed.get(name) is not None

    def _choices(self, name: str, required: bool) -> Choices:
        if name in self.given:
            return [None]
        if name == "attention_mask" and not (isinstance(seen := self.passed.get(name), Tensor) and seen.ndim > 2):
            return [ones] if required else [ones, None] if self.ids_name else [None, ones]
        return arguments.choices(self.model, name, required, self.seen)

    def _fitted(self, convention: Convention) -> LogitsChoice | None:
        """Learn from trial calls which output is the logits, and which of its axes is which. None if the call fails."""
        for batch in (1,) if convention.layout == "one_sequence" else (_BATCH, 1):
            ids = torch.zeros(batch, max(_LENGTH, convention.chunk), dtype=torch.long)
            for for_gpu in (False, True):  # Code that names a GPU or half precision runs only with those replaced.
                try:
                    return self._fit(replace(convention, for_gpu=for_gpu), ids)
                except NoLogits as problem:
                    self.problems.append(str(problem))
                    return None
                except KvportError:
                    raise
                except Exception as error:  # The model's own code may raise anything.
                    cause = f"{type(error).__name__}: {str(error).strip()[:500]}".rstrip(": .")
            self.problems.append(f"fails on token ids of shape {list(ids.shape)} ({cause})")
        return None

    def _fit(self, convention: Convention, ids: Tensor) -> LogitsChoice:
        choice = choose(self.model, convention, ids, self.seen, self.options)
        convention = choice.convention
        if len(ids) > 1 and _is_flat_transposed(self.model, convention, ids):
            convention = replace(convention, is_flat_transposed=True)
        if convention.layout == "batch_first" and _reads_columns(Wrapper(self.model, convention), ids):
            convention = replace(convention, layout="length_first")
        if convention.chunk > 1 or any(MASK.fullmatch(name) and self._is_used(name) for name in self.others):
            _require_causal(Wrapper(self.model, convention), ids)
        if self.state_name or convention.layout != "batch_first":
            _require_memory(Wrapper(self.model, convention), ids)
        _require_unread_targets(self.model, convention, ids)
        return replace(choice, convention=convention)

    def _agrees_with_script(self, convention: Convention) -> bool:
        """Repeat the script's own call, with the arguments that the convention leaves out or makes anew."""
        own = {name: value for name, value in self.passed.items() if self._differs(name, value, convention)}
        self.repeated = []
        if not own or self.seen is None or self.seen.ids is None or convention.layout == "token_by_token":
            return True
        # A switch such as return_loss may leave no logits to compare, and a cache for a GPU may not run here.
        needed = {name: value for name, value in own.items() if not isinstance(value, bool)}
        essential = {name: value for name, value in needed.items() if not STATE.fullmatch(name)}
        for values in (own, needed, essential):
            if not values:
                return True
            with suppress(Exception):  # The model's own code may raise anything.
                ids, expected = self._repeat(convention, self.seen.ids, values)
                break
        else:
            self.problems.insert(0, f"cannot be called again with the {', '.join(own)} that the script passes")
            return False
        with suppress(Exception):
            found = Wrapper(self.model, convention)(ids)
            # Only an argument that left one position in the script's call, and leaves all in ours, picks positions.
            picks = arguments.every_position in convention.keywords.values()
            if close(found[:, -expected.shape[1] :], expected, 1e-3) and (not picks or found.shape != expected.shape):
                self.repeated = list(values)
                return True
        self.problems.insert(0, f"gives other logits without the {', '.join(values)} that the script passes")
        return False

    def _differs(self, name: str, value: Any, convention: Convention) -> bool:
        """Return whether the script passed something for `name` that may matter, and the convention does not."""
        if name not in self.others or name in self.given or value is None or TARGETS.fullmatch(name):
            return False
        if isinstance(value, bool | str):
            return name not in convention.keywords and not _NOT_FOR_INFERENCE.search(name)
        return not (name == "attention_mask" and getattr(value, "ndim", 0) == 2)

    def _repeat(self, convention: Convention, ids: Tensor, values: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Return the script's ids as [batch, length], and the logits that its `values` give for them."""
        if ids.numel() > _REPLAYED_TOKENS and ids.ndim == 2 and convention.layout == "batch_first":
            batched = [name for name, v in values.items() if isinstance(v, Tensor) and v.ndim and len(v) == len(ids)]
            if all(isinstance(value, Tensor | int | float | str) for value in values.values()):
                with suppress(Exception):  # One sequence costs less, if the arguments can be cut down to it.
                    first = values | {name: values[name][:1] for name in batched}
                    return self._repeat(convention, ids[0], first)
        ids = ids.long().T if convention.layout == "length_first" and ids.ndim == 2 else torch.atleast_2d(ids.long())
        keywords = convention.keywords | {name: Fresh(value) for name, value in values.items()}
        return ids, Wrapper(self.model, replace(convention, keywords=keywords))(ids)


def _one_hot_width(model: nn.Module) -> int:
    """Return the input width of the first layer, if the model has no embedding and another layer gives that width."""
    layers = [layer for layer in model.modules() if isinstance(layer, (nn.Embedding, *_INPUT_WIDTHS))]
    if not layers or any(isinstance(layer, nn.Embedding) for layer in layers):
        return 0
    width = next(getattr(layers[0], name) for kind, name in _INPUT_WIDTHS.items() if isinstance(layers[0], kind))
    return width if width > 1 and any(len(weight) == width for weight in model.parameters() if weight.ndim) else 0


def _is_flat_transposed(model: nn.Module, convention: Convention, ids: Tensor) -> bool:
    """Return whether logits with a row for each token must be read in the other order, for an id to reach its row."""
    if convention.layout not in ("batch_first", "length_first"):
        return False
    if Wrapper(model, convention).outputs(ids)[convention.output].shape[:-1] != (ids.numel(),):
        return False
    changed = ids.clone()
    changed[0, -1] = 1

    def reaches(wrapper: Wrapper) -> bool:
        return not torch.equal(wrapper(ids)[0, -1].clone(), wrapper(changed)[0, -1])

    transposed = replace(convention, is_flat_transposed=True)
    return not reaches(Wrapper(model, convention)) and reaches(Wrapper(model, transposed))


def _reads_columns(wrapper: Wrapper, ids: Tensor) -> bool:
    """Return whether the first id reaches the next sequence and not its own, as if ids were [length, batch]."""
    changed = ids.clone()
    changed[0, 0] = 1
    before, after = wrapper(ids).clone(), wrapper(changed)
    if before.shape[1] != ids.shape[1] or len(ids) == 1:
        return False
    return torch.equal(before[0, 1:], after[0, 1:]) and not torch.equal(before[1, 0], after[1, 0])


def _require_causal(wrapper: Wrapper, ids: Tensor) -> None:
    """Reject a call that is not causal: a mask of the wrong form may hide nothing, and padding may leak backwards."""
    changed = ids.clone()
    changed[:, 1:] = 1
    before, after = wrapper(ids).clone(), wrapper(changed)
    if not before.isfinite().any(-1).all() or (before.shape[1] > 1 and not close(after[:, 0], before[:, 0], 1e-5)):
        raise NoLogits("lets a position see later ones, with the mask or the padding that it needs")


def _require_memory(wrapper: Wrapper, ids: Tensor) -> None:
    """Reject a call that ignores earlier tokens, as when a recurrent cell takes a whole text for a batch."""
    changed = ids.clone()
    changed[:, 0] = 1
    if torch.equal(wrapper(ids)[:, -1].clone(), wrapper(changed)[:, -1]):
        raise NoLogits("carries nothing from one position to the next")


def _require_unread_targets(model: nn.Module, convention: Convention, ids: Tensor) -> None:
    """Refuse a model whose logits depend on its targets, which are then a decoder's input."""
    names = [name for name, make in convention.keywords.items() if make is arguments.targets_like_ids]
    others = convention.keywords | {name: lambda call: call.ids + 1 for name in names}
    if names and not close(
        Wrapper(model, replace(convention, keywords=others))(ids), Wrapper(model, convention)(ids), 1e-5
    ):
        raise KvportError(
            f"{type(model).__name__} computes its logits from {', '.join(names)} too, as an encoder-decoder does. "
            "kvport takes models that predict the next token from one sequence."
        )
