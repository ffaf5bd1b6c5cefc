"""Chooses how a checkpoint becomes a model: by the user's own code, or by a built-in family."""

from kvport_models.checkpoint import WRAPPERS, Checkpoint
from kvport_models.errors import LoadError, listed
from kvport_models.families import FAMILIES, pretrained
from kvport_models.family import Family
from kvport_models.options import LoadOptions
from kvport_models.own import code


def family_of(checkpoint: Checkpoint, options: LoadOptions) -> Family:
    """The user's own code if they name it, or else the first family that recognises the checkpoint."""
    if not checkpoint.weights:
        keys = listed([str(key) for key in checkpoint.contents]) or "none"
        raise LoadError(
            f"{checkpoint.path} holds no weights that can be found; its keys are: {keys}. "
            f"Save the state dict alone, or under one of {', '.join(WRAPPERS[:4])}."
        )
    if options.model:
        return code.FAMILY
    for family in FAMILIES:
        if family.recognises(checkpoint):
            return family
    if options.base_model:
        return pretrained.FAMILY
    raise LoadError(
        f"{checkpoint.path} is of no known family; its tensors are {listed(list(checkpoint.weights), 3)}. Name the "
        "code that wrote it with --model FILE.py:Name, or, for a transformers model, give --base-model NAME_OR_FOLDER."
    )
