"""Chooses how a checkpoint becomes a model: by the user's own code, or by a built-in family."""

from kvport_models.checkpoint import Checkpoint
from kvport_models.errors import LoadError, Remedy, listed
from kvport_models.families import FAMILIES, pretrained
from kvport_models.family import Family
from kvport_models.options import LoadOptions
from kvport_models.own import code, script
from kvport_models.reading.names import shared_prefixes
from kvport_models.reading.state_dicts import WRAPPERS


def recognise(checkpoint: Checkpoint, options: LoadOptions) -> tuple[Family, Checkpoint]:
    """The user's own code if they name it, or else the first family that knows the tensors, behind any wrapper."""
    if not checkpoint.weights:
        keys = listed([str(key) for key in checkpoint.contents]) or "none"
        raise LoadError(
            f"{checkpoint.path} holds no weights that can be found; its keys are: {keys}. "
            f"Save the state dict alone, or under one of {', '.join(WRAPPERS[:4])}."
        )
    if options.script or options.model:
        if options.family:
            raise LoadError("--family does not apply to your own code. Leave it out.", Remedy(family=None))
        return script.FAMILY if options.script else code.FAMILY, checkpoint
    for inner in map(checkpoint.without, shared_prefixes(checkpoint.weights)):
        for family in FAMILIES:
            if options.family in (None, family.name) and family.recognises(inner):
                return family, inner
    if options.family:
        raise LoadError(
            f"--family {options.family}: {checkpoint.path} does not have the tensors of such a family. The families "
            f"are {', '.join(family.name for family in FAMILIES)}.",
            Remedy(family=None),
        )
    if options.base_model:
        return pretrained.FAMILY, checkpoint
    raise LoadError(
        f"{checkpoint.path} is of no known family; its tensors are {listed(list(checkpoint.weights), 3)}. Name the "
        "code that wrote it with --script FILE.py or --model FILE.py:Name, or, for a transformers model, give "
        "--base-model NAME_OR_FOLDER.",
        Remedy(script="SCRIPT.py"),
    )
