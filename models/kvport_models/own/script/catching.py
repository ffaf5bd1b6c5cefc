"""Runs a script as `python FILE.py ARGS` would, up to its first forward pass on token ids."""

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import FrameType, ModuleType

import torch
from torch import nn

from kvport_models.errors import LoadError
from kvport_models.own.calling import FirstCall
from kvport_models.own.importing import make_importable
from kvport_models.own.running import guarded
from kvport_models.own.running.process import is_users
from kvport_models.own.running.stopping import stopping
from kvport_models.own.script.holdings import Holdings, holdings_of
from kvport_models.own.script.provenance import Provenance

_ARGUMENTS = "It runs in the current folder, with the arguments that follow --."


@dataclass(frozen=True)
class Caught:
    module: nn.Module
    call: FirstCall
    holdings: Holdings
    place: str
    """The script's line that made the call."""
    is_training: bool


def catch(script: Path, args: Sequence[str], *, watch_weights: bool) -> Caught:
    """With `watch_weights`, `provenance.never_loaded` can be asked about the module."""
    if not script.is_file():
        raise LoadError(f"There is no file {script}. Check the path.")
    caught: list[Caught] = []
    trained: list[bool] = []
    top = sys._getframe()

    def at_forward(module: nn.Module, call: FirstCall, frames: list[FrameType]) -> bool:
        frames = frames[: frames.index(top)] if top in frames else frames
        line = next((frame for frame in frames if _is_callers(frame)), frames[0])
        place = f"{Path(line.f_code.co_filename).name}:{line.f_lineno}"
        caught.append(Caught(module, call, holdings_of(frames), place, module.training and torch.is_grad_enabled()))
        return True

    ending = "ended"
    try:
        with (
            _as_main(script) as main,
            torch.compiler.set_stance("force_eager"),
            guarded([str(script), *args]),
            Provenance() if watch_weights else nullcontext(),
            stopping(at_forward, lambda: trained.append(True)),
        ):
            exec(compile(script.read_bytes(), main.__file__ or "", "exec", dont_inherit=True), vars(main))
    except LoadError:
        raise
    except SystemExit as exit:
        ending = f"exited ({exit.code})" if exit.code else "ended"
    except Exception as error:  # The user's code may raise anything.
        raise LoadError(f"{script} failed before its first forward pass.\n{_traceback(error)}{_ARGUMENTS}") from error
    if not caught:
        raise LoadError(
            f"{script} {'began to train' if trained else ending} with no forward pass of a torch.nn.Module on token "
            f"ids. {_ARGUMENTS} For a file that only defines the model, use --model FILE.py:Name."
        )
    return caught[0]


def _is_callers(frame: FrameType) -> bool:
    is_ours = str(frame.f_globals.get("__name__")).startswith("kvport_")
    return is_users(frame.f_code.co_filename) and frame.f_code.co_name != "forward" and not is_ours


def _traceback(error: Exception) -> str:
    """The last lines of the user's own code, and the error."""
    ours = str(Path(__file__).parents[2])
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if is_users(frame.filename) and not frame.filename.startswith(ours)]
    return "".join([*traceback.format_list(own[-3:]), *traceback.format_exception_only(error)])[-3000:].rstrip() + "\n"


@contextmanager
def _as_main(script: Path) -> Iterator[ModuleType]:
    """Also gives the script its own `model.py` or `config.py`, whatever this process imported under those names."""
    path = script.absolute()
    root = make_importable(path)
    main = ModuleType("__main__")
    main.__file__, main.__package__ = str(path), ".".join(path.parent.relative_to(root).parts) or None
    names = {file.stem for folder in (root, path.parent) for file in folder.iterdir()}

    def is_local(name: str) -> bool:
        top = name.partition(".")[0]
        is_source = is_users(getattr(sys.modules[name], "__dict__", {}).get("__file__"))
        return top in names and is_source and not top.startswith("kvport")

    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name == "__main__" or is_local(name)}
    sys.modules["__main__"] = main
    try:
        yield main
    finally:
        sys.modules.update(hidden)
