"""Finds the weights file that a source means."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from kvport_common.errors import KvportError, Remedy, listed
from kvport_common.signatures import CHECKPOINT_SUFFIXES
from kvport_models.checkpoints import hub
from kvport_models.checkpoints.checkpoint import Checkpoint, read_checkpoint
from kvport_models.checkpoints.distributed import METADATA
from kvport_models.checkpoints.state_dicts import JOIN_SHARDS
from kvport_models.options import LoadOptions

_NOT_WEIGHTS = re.compile(
    r"(train|val|test|tokenizer|training_args)\.bin|(optimizer|scheduler|scaler|rng_state(_\d+)?)\.(pt|pth|bin)"
    r"|.*_optim_states\.pt"
)
_PREFERRED = (
    r"ckpt\.pt",
    r"best\.pt",
    r"latest\.pt",
    r"step_(\d+)\.pt",
    r"quantized_weight\.pt",
    *map(re.escape, (*hub.WEIGHTS_FILES, *hub.ADAPTER_FILES, METADATA)),
    r".+_best\.pt",
    r".+_latest\.pt",
    r"(?:zero_pp_rank_0_)?mp_rank_00_model_states\.pt",
    r"last\.ckpt",
)
_SHARD_OF_INDEX = r".*-\d+-of-0*(?:[2-9]|[1-9]\d+)\.\w+"
_DISTRIBUTED_SHARD = r".*\.distcp"
_STEP_FOLDER = r"(?:(?:checkpoint|ckpt|global_step|step|iter|epoch)[-_=]?)?\d+"
_OUTPUT_FOLDERS = ("final", "checkpoints", "pytorch_model_fsdp_0")
_MAX_DEPTH = 3
_BY_TRAINER = "Join the ranks' files with the conversion script of the code that trained it."
_SHARDS = {
    _DISTRIBUTED_SHARD: "Give the folder that holds all the .distcp files and .metadata.",
    r"(\w+_)?zero_pp_rank_\d+_.*": "Join them with the script that DeepSpeed saved: python zero_to_fp32.py . joined",
    _SHARD_OF_INDEX: "Give the folder that holds all the shards and their .index.json.",
}
_ONE_OF_RANKS = r"(mp_rank_|consolidated\.)\d+(.*)"


def open_source(source: str | Path, options: LoadOptions | None = None, verify: bool = True) -> Checkpoint:
    """Read a checkpoint file, the one that a folder holds, or a hub model's."""
    options = options or LoadOptions()
    path = Path(source).expanduser()
    if not path.exists():
        name = None if path.suffix.lower() in (*CHECKPOINT_SUFFIXES, ".py") else hub.name_of(source)
        if name is None:
            raise KvportError(
                f"There is no file or folder {source}. Check the path; a hub name has the form owner/name."
            )
        repository = hub.Repository(name, options.revision, options.subfolder)
        return replace(read_checkpoint(repository.download_weights(), options.weights, verify), repository=repository)
    if (options.revision or options.subfolder) and not options.base_model:
        raise KvportError(
            f"--{'revision' if options.revision else 'subfolder'} does not apply to a path. Leave it out.",
            Remedy(revision=None, subfolder=None),
        )
    file, notes = find_weights(path) if path.is_dir() else (path, [])
    _refuse_one_shard(file)
    checkpoint = read_checkpoint(file, options.weights, verify)
    above = tuple(folder for folder in file.parents[1:] if path.is_dir() and folder.is_relative_to(path))
    if not above and re.fullmatch(_STEP_FOLDER, file.parent.name):  # A trainer keeps the tokenizer one level up.
        above = (file.parent.parent,)
    return replace(checkpoint, notes=notes + checkpoint.notes, above=above)


def find_weights(folder: Path) -> tuple[Path, list[str]]:
    """Return the weights file in a folder or in its latest step's folder, and a note if there are others."""
    found = _search(folder, _MAX_DEPTH)
    if found is None and (gguf := next(folder.glob("*.gguf"), None)):
        return gguf, []  # Reading it names the format, and what to export in its place.
    if found is None:
        raise KvportError(
            f"{folder} holds no weights file ({', '.join(CHECKPOINT_SUFFIXES)}). Name the checkpoint or its folder."
        )
    file, passed = found
    if not passed:
        return file, []
    newer = [path for path in passed if path.stat().st_mtime > file.stat().st_mtime + 60]
    names = [path.relative_to(folder).as_posix() + (" (newer)" if path in newer else "") for path in passed]
    return file, [f"Read {file.relative_to(folder).as_posix()}, and not {listed(names)}. Name another to read that."]


def _search(folder: Path, depth: int) -> tuple[Path, list[Path]] | None:
    """Return the file to read, and the other files and folders of weights that were passed over."""
    entries = sorted(folder.iterdir())
    files = [path for path in entries if path.is_file() and _may_be_weights(path.name.lower())]
    steps = [path for path in entries if path.is_dir() and re.fullmatch(_STEP_FOLDER, path.name.lower())]
    steps.sort(key=_numbers, reverse=True)
    if file := _choose_file(folder, files):
        others = [path for path in files if path != file and not any(re.fullmatch(one, path.name) for one in _SHARDS)]
        return file, others + steps
    named = [folder / name for name in _OUTPUT_FOLDERS if (folder / name).is_dir()]
    inner = list(dict.fromkeys([*_deepspeed_latest(folder, entries), *named[:1], *steps, *named[1:]]))
    for candidate in inner if depth else ():
        if found := _search(candidate, depth - 1):
            return found[0], [*found[1], *(path for path in inner if path != candidate)]
    return None


def _may_be_weights(name: str) -> bool:
    return name in (METADATA, *hub.WEIGHTS_FILES) or (
        name.endswith((*CHECKPOINT_SUFFIXES, ".distcp")) and not _NOT_WEIGHTS.fullmatch(name)
    )


def _choose_file(folder: Path, files: list[Path]) -> Path | None:
    """Choose the file with the most preferred name, or else the only one. Of a series, take the highest step."""
    for pattern in _PREFERRED:
        if matches := [path for path in files if re.fullmatch(pattern, path.name.lower())]:
            return max(matches, key=_numbers)
    # A loss or a rank is no step.
    series = len({re.sub(r"\d+", "0", path.name) for path in files}) == 1 and not re.search(
        r"\d\.\d|rank", files[0].stem
    )
    if len(files) > 1 and not series:
        if 0 < len(holding := [path for path in files if _holds_weights(path)]) < len(files):
            return _choose_file(folder, holding)
        names = listed([path.name for path in files])
        ranks = f" If each is one rank's shard: {JOIN_SHARDS}" if "rank" in names else ""
        raise KvportError(
            f"{folder} holds several weights files: {names}. Name the one to use.{ranks}",
            Remedy(source=str(folder / "FILE")),
        )
    return max(files, key=_numbers, default=None)


def _holds_weights(file: Path) -> bool:
    """Return False for an optimizer's or a trainer's state. An unreadable file may be the one that is meant."""
    try:
        return bool(read_checkpoint(file, verify=False).weights)
    except KvportError:
        return True


def _deepspeed_latest(folder: Path, entries: Iterable[Path]) -> list[Path]:
    """Return the step's folder that DeepSpeed names in its file `latest`, if there is one."""
    latest = folder / "latest"
    tag = latest.read_bytes().strip() if latest.is_file() and latest.stat().st_size < 256 else None
    return [path for path in entries if path.name.encode(errors="replace") == tag and path.is_dir()]


def _numbers(path: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", path.name)]


def _refuse_one_shard(file: Path) -> None:
    way_out = next((way for pattern, way in _SHARDS.items() if re.fullmatch(pattern, file.name)), None)
    if not way_out and (match := re.fullmatch(_ONE_OF_RANKS, file.name)):
        ranks = re.compile(rf"{re.escape(match[1])}\d+{re.escape(match[2])}")
        way_out = _BY_TRAINER if sum(bool(ranks.fullmatch(path.name)) for path in file.parent.iterdir()) > 1 else None
    if way_out:
        is_joined_here = re.fullmatch(f"{_SHARD_OF_INDEX}|{_DISTRIBUTED_SHARD}", file.name)
        raise KvportError(
            f"{file} is one shard of a checkpoint, and holds only a part of the weights. {way_out}",
            Remedy(source=str(file.parent)) if is_joined_here and _has_index(file.parent) else None,
        )


def _has_index(folder: Path) -> bool:
    return any(
        (folder / name).is_file() for name in (METADATA, *hub.WEIGHTS_FILES) if not name.endswith(CHECKPOINT_SUFFIXES)
    )
