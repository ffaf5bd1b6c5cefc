"""Compares the settings that a checkpoint stores with those that the user's code built the model with.

A setting such as the number of heads changes no tensor's shape, so the weights load whatever its value is.
"""

import enum
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn
from torch.nn.parameter import is_lazy

from kvport_common.errors import KvportError, Remedy, listed
from kvport_models.checkpoints.checkpoint import Checkpoint
from kvport_models.checkpoints.prefixes import align_names, clean_name
from kvport_models.checkpoints.values import Opaque
from kvport_models.options import LoadOptions
from kvport_models.settings.names import affects_logits, canonical_name, is_on, subject, synonym, words
from kvport_models.settings.stored import is_model_section, sections, top_level_settings
from kvport_models.user_code.evidence.module_settings import Constructors, Values, is_plain, names_read, settings_of

_FILLED_IN = ("context", "width", "layers", "heads", "kv_heads")
NOTHING_STORED = "No stored setting can be compared, so those that change no tensor's shape rest on your code."


@dataclass(frozen=True)
class BuildRecord:
    """What is known of how the user's code built the module."""

    constructors: Constructors = field(default_factory=Constructors)
    parsed: Values = field(default_factory=dict)
    """A script's parsed arguments, or the settings that a constructor was handed."""
    variables: Values = field(default_factory=dict)
    flags_for: Callable[[str, Any], tuple[str, ...]] = lambda name, value: ()
    """The script's arguments that give a setting a value, if they are known."""


class _Stored(NamedTuple):
    name: str
    value: Any
    place: str
    """Empty for the checkpoint's top level."""


class _Difference(NamedTuple):
    stored: _Stored
    name: str
    value: Any


class Comparison:
    """Compares one module with one checkpoint's stored settings."""

    def __init__(
        self, model: nn.Module, build_record: BuildRecord, checkpoint: Checkpoint, options: LoadOptions
    ) -> None:
        self.model, self.build_record, self.checkpoint, self.options = model, build_record, checkpoint, options
        self.held, self.read = settings_of(model, build_record.constructors), names_read(model)
        self.sizes = {size for tensor in checkpoint.weights.values() for size in tensor.shape}
        replaced = {canonical_name(name) for name in options.overrides}
        self.in_pickle = [
            one
            for one in _pickled_differences(model, build_record.constructors, checkpoint)
            if not options.ignores(one.name)
        ]
        self.stored = [
            one
            for one in _stored(checkpoint, options)
            if not options.ignores(one.name) and canonical_name(one.name) not in replaced
        ]

    def require_agreement(self) -> list[str]:
        """Refuse a setting that differs and may change the logits. Returns the evidence.

        Call this once the weights have loaded, so that sizes need no comparing.
        """
        relevant = [one for one in self.stored if self._affects_logits(one) and canonical_name(one.name) != "width"]
        if differences := list(filter(None, map(self._difference, relevant))) or self._in_pickle():
            raise self._error("The model is not built as it was trained.", differences)
        if unknown := [one.name for one in relevant if self._is_unknown(one)]:
            raise KvportError(
                f"The checkpoint's model has the setting {listed(unknown)}, and this code has none such, so other "
                "code may have trained it. Name that code, give the value under the name that this code has for it, "
                "or give --ignore-setting NAME if it changes no logit.",
                Remedy(ignore_setting=tuple(unknown)) if self.options.script else Remedy(script="SCRIPT.py"),
            )
        agreed = [f"{one.name}={one.value!r}" for one in relevant if any(self._sources(one))]
        if agreed:
            return [f"The model's settings are those that the checkpoint stores: {listed(agreed, 6)}."]
        if pickled_module(self.checkpoint):
            return ["The model's settings are those of the module that the checkpoint holds."]
        return [NOTHING_STORED]

    def explain(self, mismatch: KvportError) -> KvportError:
        """Extend the refusal of weights that do not fit with the stored settings that are the likely cause."""
        likely = [
            one
            for one in self.stored
            if affects_logits(one.name, in_model_section=True)
            or canonical_name(one.name) == "context"
            or _shows_in_tensors(one)
        ]
        differences = list(filter(None, map(self._difference, likely)))
        if not any(self.build_record.flags_for(one.name, one.stored.value) for one in differences):
            differences = self._by_shapes() or differences
        return self._error(f"{mismatch}\n", differences, can_be_ignored=False) if differences else mismatch

    def length(self) -> int | None:
        """Return the context length that was trained, where the code has a longer one under the same name."""
        contexts = (one for one in self.stored if canonical_name(one.name) == "context" and one.name in self.held)
        shorter = (one.value for one in contexts if type(one.value) is int and one.value > 1 and self._difference(one))
        return min(shorter, default=None)

    def _by_shapes(self) -> list[_Difference]:
        """Find the script's arguments that alone have the size of an axis on which the stored tensors differ."""
        own = {clean_name(name): tensor.shape for name, tensor in self.model.named_parameters() if not is_lazy(tensor)}
        stored = align_names(self.checkpoint.weights, own)
        shapes = [(own[name], stored[name].shape) for name in own if name in stored]
        sizes = {pair for built, kept in shapes if len(built) == len(kept) for pair in zip(built, kept, strict=True)}
        found = []
        for size in {built for built, kept in sizes if built != kept}:
            names = [name for name, values in self.build_record.parsed.items() if values == [size]]
            names = [name for name in names if affects_logits(name) or canonical_name(name) == "context"]
            others = {kept for built, kept in sizes if built == size}
            if len(names) == len(others) == 1:
                found.append(_Difference(_Stored(names[0], others.pop(), ""), names[0], size))
        return found

    def _in_pickle(self) -> list[_Difference]:
        """Return the differences from a pickled module, under the names of the script's arguments if it has them."""
        named = {one.name: synonym(one.name, self.build_record.parsed) or one.name for one in self.in_pickle}
        return list({one.name: one._replace(name=named[one.name]) for one in self.in_pickle}.values())

    def _affects_logits(self, one: _Stored) -> bool:
        is_read = one.name in self.read and bool(one.place)
        return affects_logits(one.name, is_read=is_read, in_model_section=is_model_section(one.place))

    def _sources(self, one: _Stored) -> list[Values]:
        """Look the setting up, also by synonym, in the module, the parsed arguments and the script's variables."""
        places = (self.held, self.build_record.parsed, self.build_record.variables if one.place else {})
        return [_alike(one.name, place) for place in places]

    def _difference(self, one: _Stored) -> _Difference | None:
        held, parsed, variables = self._sources(one)
        # A model may keep something else than it was given under the same name, so the script's argument counts too.
        deciding = [*held.items(), *parsed.items()] or [*variables.items()]
        if not deciding:
            return self._renamed(one)
        if any(_equal(one.value, value) for _, values in deciding for value in values):
            return None
        is_set_later = not variables or canonical_name(one.name) in _FILLED_IN or _shows_in_tensors(one)
        if not parsed and is_set_later and (one.value is None or (type(one.value) is int and one.value < 0)):
            return None  # It leaves the value to the constructor.
        name, values = next(iter((parsed or variables or held).items()))
        return _Difference(
            one, name, next((value for value in values if not _equal(one.value, value)), deciding[0][1][0])
        )

    def _renamed(self, one: _Stored) -> _Difference | None:
        """Compare a switch that a trainer passes on under another name, as `no_rope` may become `use_rotary`.

        With --model, nothing passes it on, so the class leaves it at its default.
        """
        about, is_denial = subject(one.name)
        if not self.options.model or not about or not isinstance(one.value, bool | str):
            return None
        given = {*self.options.overrides, *(other.name for other in self.stored)}
        for name, values in self.held.items():
            if name not in given and subject(name)[0] == about and type(values[0]) is type(one.value):
                wanted = one.value if subject(name)[1] == is_denial else not one.value
                if not any(_equal(wanted, value) for value in values):
                    return _Difference(one, name, values[0])
        return None

    def _is_unknown(self, one: _Stored) -> bool:
        """Return whether the code lacks this setting of the model.

        A number is not unknown if the code holds it under another name, or if it shows in the tensors' shapes.
        """
        attends = not self.read.isdisjoint(("softmax", "scaled_dot_product_attention"))
        is_the_models = is_model_section(one.place) or (canonical_name(one.name) == "heads" and attends)
        if not is_the_models or not is_on(one.value) or any(self._sources(one)) or one.name in self.read:
            return False
        if not affects_logits(one.name) or canonical_name(one.name) == "layers":
            return False
        stored = {
            canonical_name(other.name) for other in self.stored
        }  # What one of these gave says nothing of this one.
        named = (*self.held.items(), *self.build_record.parsed.items(), *self.build_record.variables.items())
        others = (value for name, values in named if canonical_name(name) not in stored for value in values)
        held = (value for value in others if type(value) is type(one.value))
        return one.value is True or not (
            any(_equal(one.value, value) for value in held) or (type(one.value) is int and one.value in self.sizes)
        )

    def _error(self, start: str, differences: list[_Difference], can_be_ignored: bool = True) -> KvportError:
        said = [
            f"{one.stored.name}={one.stored.value!r}, where the code has {one.name}={one.value!r}"
            for one in differences
        ]
        remedy: Remedy | None
        if self.options.model:
            arguments = next(iter(self.build_record.constructors.of(self.model)), {})
            settable = {one.name: "VALUE" for one in differences if one.name in arguments and self._renamed(one.stored)}
            remedy = Remedy(overrides=settable) if settable else Remedy(model_config="FILE.py:Config")
            way_out = "Give the code's setting with --set, or name the class that takes them with --model-config"
        else:
            flags = tuple(
                flag for one in differences for flag in self.build_record.flags_for(one.name, one.stored.value)
            )
            remedy = Remedy(script_args=flags) if flags else None
            way_out = f"Give the script {' '.join(flags)} after --" if flags else "Give the script the stored values"
        ignoring = ", or give --ignore-setting NAME for one that changes no logit" if can_be_ignored else ""
        gap = "" if start.endswith("\n") else " "
        return KvportError(f"{start}{gap}The checkpoint has {'; '.join(said[:8])}. {way_out}{ignoring}.", remedy)


def stored_names(checkpoint: Checkpoint, options: LoadOptions) -> Collection[str]:
    """Return the canonical names of the settings that the checkpoint stores."""
    return {canonical_name(one.name) for one in _stored(checkpoint, options)}


def _stored(checkpoint: Checkpoint, options: LoadOptions) -> Iterator[_Stored]:
    """Yield each stored setting once, from its first place: a resumed run stores the model's beside its defaults."""
    places: dict[str, Mapping[Any, Any]] = {**sections(checkpoint, options, beside=True)}
    places[""] = top_level_settings(checkpoint)
    known: set[str] = set()
    for place, section in places.items():
        found = [one for one in _flat(section, place) if canonical_name(one.name) not in known]
        known.update(canonical_name(one.name) for one in found)
        yield from found


def pickled_module(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """Return the attributes of the module that the weights are in, if one was pickled whole."""
    root: Any = checkpoint.contents
    for key in checkpoint.wrapper.split(".") if checkpoint.wrapper else ():
        root = root.get(key) if isinstance(root, dict) else None
    return root if isinstance(root, dict) and "_modules" in root else None


def _pickled_differences(model: nn.Module, constructors: Constructors, checkpoint: Checkpoint) -> Iterator[_Difference]:
    """Compare the attributes of a module that was pickled whole, where they were a constructor's arguments."""
    root = pickled_module(checkpoint)
    for path, module in model.named_modules():
        record = root
        for name in path.split(".") if path else ():
            inner = record.get("_modules") if isinstance(record, dict) else None
            record = inner.get(name) if isinstance(inner, dict) else None
        if isinstance(record, dict) and "_modules" in record:
            arguments = {canonical_name(name) for call in constructors.of(module) for name in call}
            for name, value in vars(module).items():
                is_setting = canonical_name(name) in arguments and affects_logits(name, in_model_section=True)
                if (
                    is_setting
                    and is_plain(value)
                    and is_plain(record.get(name, ...))
                    and not _equal(record[name], value)
                ):
                    yield _Difference(_Stored(name, record[name], path), name, value)


def _flat(section: Mapping[Any, Any], place: str) -> Iterator[_Stored]:
    for name, value in section.items():
        if isinstance(value, Mapping):
            if affects_logits(str(name)) or "model" in str(name):
                yield from _flat(value, place)
        elif is_plain(value) and not isinstance(value, Opaque):
            yield _Stored(str(name), value, place)


def _shows_in_tensors(one: _Stored) -> bool:
    return any(word in words(one.name).split("_") for word in ("vocab", "tie", "tied", "tokenizer", "dataset"))


def _alike(name: str, values: Values) -> Values:
    if name in values:
        return {name: values[name]}
    return {other: values[other] for other in values if canonical_name(other) == canonical_name(name)}


def _equal(stored: Any, held: Any) -> bool:
    if isinstance(held, enum.Enum):
        return _equal(stored, held.value) or _equal(stored, held.name)
    if isinstance(stored, list | tuple) and isinstance(held, list | tuple):
        return len(stored) == len(held) and all(map(_equal, stored, held))
    if isinstance(stored, int | float) and isinstance(held, int | float):
        return stored == held or (float in (type(stored), type(held)) and math.isclose(stored, held, rel_tol=1e-6))
    return str(stored).lower() == str(held).lower()
