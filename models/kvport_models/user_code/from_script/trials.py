"""Tests the settings that no checkpoint stores, by building the model with other values for them.

Trained weights predict best under the settings that they were trained with. If another number of heads, or a switch
the other way, does clearly better on the script's own batch, then the script lacks a flag of the training run.
A flag that was left at its default, changes the logits and cannot be tested so has no evidence, and must be given.
So must one whose default does even a little worse than another value.
"""

import copy
from collections.abc import Collection, Iterator, MutableMapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kvport_common.errors import KvportError, Remedy, listed
from kvport_models.checkpoints.limits import size_limit
from kvport_models.options import LoadOptions
from kvport_models.settings.names import affects_logits, canonical_name, words
from kvport_models.user_code.calling import Wrapper
from kvport_models.user_code.cpu import cpu_copy
from kvport_models.user_code.evidence.module_settings import fields_of, names_read, words_compared
from kvport_models.user_code.from_script.flags import Flags
from kvport_models.weights.stored_loss import Batch, token_losses

_TOKENS = 1024
_MOST_WORK = 1 << 39
"""Weights times tokens, of all the trials together."""
_MOST_TRIALS = 40
_GAIN, _GAIN_OF_A_NUMBER, _STANDARD_ERRORS = 0.02, 0.25, 5
"""In nats. A scale or a size may do a little better by chance, in a model that has not trained for long."""
_DOUBT, _STANDARD_ERRORS_OF_DOUBT = 0.01, 3
"""A smaller gain proves no value wrong, but it leaves a flag's default with no evidence."""
_HEADS = (1, 2, 3, 4, 6, 8, 12, 16, 32)
_ACTIVATIONS = ("relu", "gelu", "silu")
_SWITCHED_ON = (2, 8, 32, 128)


class _Setting(NamedTuple):
    name: str
    value: Any
    flag: str | None
    """The name of the script's argument that gives it."""

    @property
    def is_heads(self) -> bool:
        return canonical_name(self.name) == "heads" and type(self.value) is int

    @property
    def is_depth(self) -> bool:
        return canonical_name(self.name) == "layers" and type(self.value) is int

    def is_at(self, name: Any, value: Any) -> bool:
        is_same = type(value) is type(self.value) and value == self.value
        return (
            is_same
            and isinstance(name, str)
            and (canonical_name(name) == canonical_name(self.name) or name == self.flag)
        )


class _Trial(NamedTuple):
    setting: _Setting
    value: Any
    gains: Tensor
    """By how much each token's loss is lower than with the script's value."""

    def is_clear(self, sign: int, least: float, standard_errors: int = _STANDARD_ERRORS) -> bool:
        noise = standard_errors * float(self.gains.std()) / len(self.gains) ** 0.5
        return sign * float(self.gains.mean()) > max(noise, least)

    @property
    def is_better(self) -> bool:
        is_number = type(self.value) in (int, float) and not self.setting.is_heads
        return self.is_clear(1, _GAIN_OF_A_NUMBER if is_number else _GAIN)


class SettingTrials:
    """Rebuilds a model with other values for its constructor's `arguments`. Use it under `running.guarded`."""

    def __init__(self, wrapper: Wrapper, arguments: dict[str, Any], flags: Flags, options: LoadOptions) -> None:
        self.wrapper, self.arguments, self.flags, self.options = wrapper, arguments, flags, options
        self.globals = getattr(type(wrapper.model).__init__, "__globals__", {})

    def check(self, stored: Collection[str], text: Batch | None, context: int) -> list[str]:
        """Refuse a wrong or an unproven value, and return the evidence. Settings named in `stored` have their own."""
        settings = [
            one
            for one in self._settings()
            if {canonical_name(one.name), canonical_name(one.flag or one.name)}.isdisjoint(stored)
        ]
        settings = [one for one in settings if text or self._is_left_out(one)]
        settings.sort(key=lambda one: (not one.is_heads, one.is_depth, type(one.value) in (int, float)))
        alternatives = [(one, value) for one in settings for value in self._other_values(one) if value != one.value]
        batch = _shortened(text or _any_ids(context))
        if not alternatives or len(own := _losses(self.wrapper, batch)) < 2:
            return []
        count = min(_MOST_TRIALS, _MOST_WORK // _TOKENS // max(sum(w.numel() for w in self.wrapper.parameters()), 1))
        results = [(one, value, self._losses_with(one, value, batch)) for one, value in alternatives[:count]]
        trials = [_Trial(one, value, own - losses) for one, value, losses in results if len(losses) == len(own)]
        trials = [trial for trial in trials if trial.gains.abs().max() > 1e-3]
        unproven = [trial.setting for trial in trials] + [
            one for one, _ in alternatives[count:] if one.is_heads and not count
        ]
        if text:
            # A model that does no better than the tokens' frequencies has learned nothing that a setting could spoil.
            learned = [trial for trial in trials if (own - trial.gains).mean() < _unigram_loss(batch)]
            self._refuse_better(learned, float(own.mean()))
            # The shapes fit. If no size was given, the training run too had the defaults, as far as anything shows.
            has_sizes = any(affects_logits(name) and self.flags.is_given(name) for name in self.flags.actions)
            worse = {one for one in unproven if count and all(t.is_clear(-1, 0) for t in trials if t.setting == one)}
            unproven = [one for one in unproven if (one.is_heads or one.is_depth) and has_sizes and one not in worse]
            unproven += [trial.setting for trial in learned if trial.is_clear(1, _DOUBT, _STANDARD_ERRORS_OF_DOUBT)]
        self._refuse_unproven([one for one in dict.fromkeys(unproven) if self._is_left_out(one)])
        tried = list(dict.fromkeys(trial.setting.name for trial in trials))
        return (
            [f"On the script's first batch, no other value of {listed(tried)} predicts clearly better."]
            if text and tried
            else []
        )

    def _refuse_better(self, trials: list[_Trial], loss: float) -> None:
        if better := [trial for trial in trials if trial.is_better]:
            (name, own, flag), value, gains = max(better, key=lambda trial: float(trial.gains.mean()))
            given = self.flags.that_give(flag or name, value)
            way_out = f"{' '.join(given)} after --" if given else "the settings of the training run"
            raise KvportError(
                f"The model is not built as it was trained: on the script's first batch its loss is {loss:.2f} with "
                f"{name}={own!r}, and {loss - gains.mean():.2f} with {name}={value!r}. Give the script {way_out}, or "
                f"give --ignore-setting {name} if {own!r} is meant.",
                Remedy(script_args=given) if given else None,
            )

    def _refuse_unproven(self, settings: list[_Setting]) -> None:
        if not settings:
            return
        flags = [self.flags.spelling(one.flag or "") for one in settings]
        shown = listed([f"{flag} ({one.value!r})" for flag, one in zip(flags, settings, strict=True)])
        switches = tuple(one.name for one in settings if isinstance(one.value, bool))
        valued = tuple(
            word
            for flag, one in zip(flags, settings, strict=True)
            if one.name not in switches
            for word in (flag, "VALUE")
        )
        raise KvportError(
            f"Left at the script's default: {shown}. That changes the logits and no tensor's shape, and nothing shows "
            "that the model was trained so. Give the script the value of the training run after --, even if that is "
            f"the default{', or keep a switch as it is with --ignore-setting ' + switches[0] if switches else ''}.",
            Remedy(script_args=valued) if valued else None,
        )

    def _is_left_out(self, setting: _Setting) -> bool:
        return setting.flag is not None and not self.flags.is_given(setting.flag)

    def _settings(self) -> Iterator[_Setting]:
        """Yield the settings of the constructor and its configs, and the flags and globals that the model reads."""
        parsed = {name: values[0] for name, values in self.flags.parsed.items() if name in self.flags.actions}
        heads = {name: value for name, value in self.globals.items() if canonical_name(name) == "heads"}
        reads_flags = any(value is namespace for value in self.globals.values() for namespace in self.flags.namespaces)
        known, read = set(), names_read(self.wrapper.model)
        for place in (self.arguments, *map(fields_of, self.arguments.values()), heads, parsed if reads_flags else {}):
            for name, value in place.items():
                if not isinstance(name, str) or not isinstance(value, int | float | str | None) or name.startswith("_"):
                    continue
                is_relevant = affects_logits(name, is_read=name in read, in_model_section=place is self.arguments)
                if canonical_name(name) in known or not is_relevant:
                    continue
                known.add(canonical_name(name))
                flag = _flag_of(name, value, parsed)
                if not self.options.ignores(name) and not self.options.ignores(flag or name):
                    yield _Setting(name, value, flag)

    def _other_values(self, setting: _Setting) -> list[Any]:
        name, own, flag = setting
        action = self.flags.actions[flag][0] if flag else None
        if isinstance(own, bool):
            return [not own]
        if action and action.choices is not None:
            return [choice for choice in islice(action.choices, 8) if own is None or type(choice) is type(own)]
        if setting.is_depth and flag:  # Layers that share their weights leave no trace in the shapes.
            return [depth for depth in dict.fromkeys((own - 1, own + 1, own // 2, own * 2)) if depth > 0]
        if canonical_name(name) in ("width", "layers"):
            return []
        if isinstance(own, str):
            usual = _ACTIVATIONS if canonical_name(name) == "activation" else ()
            return list(dict.fromkeys([*words_compared(self.wrapper.model, own), *usual]))[:8] if action else []
        if own is None or own <= 0:  # Such as a window or a cap that is switched off.
            kind = action.type if action else None
            return [kind(value) for value in _SWITCHED_ON] if kind is int or kind is float else []
        if setting.is_heads:
            return sorted(_HEADS, key=lambda heads: max(heads / own, own / heads))
        factors = (0.01, 0.1, 10, 100) if canonical_name(name) == "rope_base" else (0.25, 0.5, 2, 4)
        return [type(own)(own * factor) for factor in factors] if flag else []

    def _losses_with(self, setting: _Setting, value: Any, batch: Batch) -> Tensor:
        """Return the losses of the same weights under another value. Empty, if they do not fit such a model."""
        model = self.wrapper.model
        with suppress(Exception, SystemExit), ExitStack() as stack:  # The model's own code may raise anything.
            arguments = {
                name: value if setting.is_at(name, given) else _changed(given, setting, value)
                for name, given in self.arguments.items()
            }
            places: list[Any] = [self.globals, *map(vars, self.flags.namespaces)]
            for place in places:
                for name in [name for name in place if setting.is_at(name, place[name])]:
                    stack.callback(place.__setitem__, name, place[name])
                    place[name] = value
            with size_limit(model.state_dict()):
                other = cpu_copy(type(model)(**arguments))
            if _takes_weights(other, model):
                return _losses(Wrapper(other.eval(), self.wrapper.convention), batch)
        return torch.zeros(0)


def _takes_weights(other: nn.Module, model: nn.Module) -> bool:
    """Load the model's weights into `other`, and return whether both have the same. A shared one may change names."""
    own, others = model.state_dict(keep_vars=True), other.state_dict(keep_vars=True)
    common = own.keys() & others.keys()
    if any({id(state[name]) for name in common} != set(map(id, state.values())) for state in (own, others)):
        return False
    other.load_state_dict(model.state_dict(), strict=False)
    return True


def _flag_of(name: str, value: Any, parsed: dict[str, Any]) -> str | None:
    """Return the one argument with this value that means the same, has a word of its name, or abbreviates it."""
    equal = [flag for flag in parsed if type(parsed[flag]) is type(value) and parsed[flag] == value]
    own_words = {word for word in words(name).split("_") if len(word) > 3} - {"size"}
    relevant = list(filter(affects_logits, equal))
    alike = (
        [flag for flag in equal if canonical_name(flag) == canonical_name(name)]
        or [flag for flag in relevant if own_words.intersection(words(flag).split("_"))]
        or [flag for flag in relevant if _abbreviates(flag, name)]
    )
    return alike[0] if len(alike) == 1 else None


def _abbreviates(flag: str, name: str) -> bool:
    """Return whether the flag is the name with letters left out, as `nblocks` is `num_blocks`."""
    letters = words(flag).replace("_", "")
    rest = iter(words(name))
    return len(letters) > 2 and words(name).startswith(letters[0]) and all(letter in rest for letter in letters)


def _changed(config: Any, setting: _Setting, value: Any) -> Any:
    """Return a copy of a config with the other value, or the same object if it does not hold the setting."""
    changes = {name: value for name, held in fields_of(config).items() if setting.is_at(name, held)}
    if not changes:
        return config
    if isinstance(config, type):
        return type(config.__name__, (config,), changes)
    if isinstance(config, tuple):
        return config._replace(**changes)  # type: ignore[attr-defined]
    config = copy.deepcopy(config)
    for name in changes:
        if isinstance(config, MutableMapping):
            config[name] = value
        else:
            object.__setattr__(config, name, value)
    return config


def _unigram_loss(batch: Batch) -> float:
    counts = batch.targets[batch.targets >= 0].unique(return_counts=True)[1]
    return float(torch.special.entr(counts / counts.sum()).sum())


def _any_ids(context: int) -> Batch:
    """Return random ids, which show whether a setting changes the logits, and no more."""
    ids = torch.randint(2, (1, min(context, _TOKENS // 2)), generator=torch.Generator().manual_seed(0))
    return Batch(ids, ids, "any ids")


def _shortened(batch: Batch) -> Batch:
    length = min(batch.ids.shape[1], _TOKENS // 2)
    corner = (slice(_TOKENS // length), slice(length))
    return replace(batch, ids=batch.ids[corner], targets=batch.targets[corner])


def _losses(wrapper: Wrapper, batch: Batch) -> Tensor:
    return torch.cat([torch.zeros(0), *token_losses(wrapper, batch)])
