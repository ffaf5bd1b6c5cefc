"""Runs a script as `python FILE.py ARGS` would, up to the loss or the sampler after its first forward pass."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from kvport_common.errors import KvportError, Remedy
from kvport_models.user_code.calling import FirstCall
from kvport_models.user_code.calling.arguments import is_ids
from kvport_models.user_code.evidence.module_settings import Constructors
from kvport_models.user_code.evidence.variables import Variables, variables_of_frames
from kvport_models.user_code.from_script.flags import Flags
from kvport_models.user_code.from_script.initial_weights import InitialWeightTracker
from kvport_models.user_code.from_script.output_tracking import OutputTracker, is_tracked
from kvport_models.user_code.running import guarded
from kvport_models.user_code.running.importing import make_importable
from kvport_models.user_code.running.machine import GpuChecks
from kvport_models.user_code.running.patching import replaced
from kvport_models.user_code.running.process import is_users
from kvport_models.user_code.running.stopping import Answer, Forward, Stopper, stopping

_ARGUMENTS = "It runs in the current folder, with the arguments that follow --."
_SECONDS_TO_THE_LOSS = 20


@dataclass(frozen=True)
class ScriptRun:
    """What a script had when it was stopped: its model, its first call of it, and its variables."""

    module: nn.Module
    call: FirstCall
    variables: Variables
    place: str
    """The script's line that made the call."""
    is_training: bool
    constructors: Constructors
    flags: Flags
    files_loaded: list[Path]
    """The files that the script read with `torch.load`."""


def run_script(script: Path, args: Sequence[str], *, watch_weights: bool) -> ScriptRun:
    """Run the script to its first forward pass on token ids, and on to its loss or its sampler.

    With `watch_weights`, `initial_weights.never_loaded` can be asked about the module.
    """
    if not script.is_file():
        raise KvportError(f"There is no file {script}. Check the path.")
    gpu_checks, script_run = GpuChecks(), None
    while script_run is None:
        script_run = _run(script, args, watch_weights, gpu_checks)
    return script_run


def _run(script: Path, args: Sequence[str], watch_weights: bool, gpu_checks: GpuChecks) -> ScriptRun | None:
    """Run the script once. Returns None if it ended at a check for a GPU, which the next run will pass."""
    watcher, ending = _ScriptWatcher(sys._getframe()), "ended"
    try:
        with (
            _as_main(script) as main,
            torch.compiler.set_stance("force_eager"),
            guarded([str(script), *args]),
            gpu_checks.answering(),
            watcher.watching(watch_weights),
        ):
            exec(compile(script.read_bytes(), main.__file__ or "", "exec", dont_inherit=True), vars(main))
    except KvportError:
        if not watcher.script_run:
            raise
    except (Exception, SystemExit) as error:  # The user's code may raise anything. After the pass, that loses nothing.
        if not watcher.script_run and gpu_checks.waive(error):
            return None
        if isinstance(error, SystemExit):
            ending = f"exited ({error.code})" if error.code else "ended"
        elif not watcher.script_run:
            message = f"{script} failed before its first forward pass.\n{_traceback(error)}{_ARGUMENTS}"
            raise KvportError(message) from error
    if not watcher.script_run:
        raise KvportError(
            f"{script} {'began to train' if watcher.trained else ending} with no forward pass of a torch.nn.Module on "
            f"token ids. {_ARGUMENTS} For a file that only defines the model, use --model FILE.py:Name.",
            Remedy(source="CHECKPOINT" if watch_weights else None, model=f"{script}:Name")
            if ending == "ended"
            else None,
        )
    script_run = watcher.script_run
    uses = watcher.tracker.uses(watcher.trained) if watcher.tracker else ()
    # A sampling script may leave its model in training mode. It goes on to a sampler or a second pass, with no loss.
    samples = bool(uses or watcher.called_again) and not watcher.trained and not any(use.is_loss for use in uses)
    return replace(
        script_run, call=replace(script_run.call, uses=uses), is_training=script_run.is_training and not samples
    )


class _ScriptWatcher:
    stopper: Stopper

    def __init__(self, top: FrameType) -> None:
        self.top = top
        self.constructors, self.flags = Constructors(), Flags()
        self.files_loaded: list[Path] = []
        self.script_run: ScriptRun | None = None
        self.tracker: OutputTracker | None = None
        self.trained = self.called_again = False

    @contextmanager
    def watching(self, watch_weights: bool) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():  # A background job starts with it ignored.
            signal.signal(signal.SIGINT, signal.default_int_handler)
        with (
            InitialWeightTracker().watching() if watch_weights else nullcontext(),
            self.constructors.recording(),
            self.flags.recording(),
            replaced(torch, "load", self._load),
            stopping(self._at_forward, lambda: setattr(self, "trained", True)) as self.stopper,
        ):
            yield

    def _load(self, original: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(name := f if isinstance(f, str | os.PathLike) else getattr(f, "name", None), str | os.PathLike):
            self.files_loaded.append(Path(name).absolute())
        return original(f, *args, **kwargs)

    def _at_forward(self, forward: Forward) -> bool | Answer:
        module, call, frames, given = forward
        if self.script_run:  # A head or a loss may be a module that takes ids too.
            self.called_again = module is self.script_run.module
            return self.called_again or not any(map(is_tracked, tree_leaves(given)))
        frames = frames[: frames.index(self.top)] if self.top in frames else frames
        line = next((frame for frame in frames if _is_callers(frame)), frames[0])
        place = f"{Path(line.f_code.co_filename).name}:{line.f_lineno}"
        is_training = module.training and torch.is_grad_enabled()
        call, self.flags.variables = _as_it_is_now(call), set(vars(sys.modules["__main__"]))
        self.script_run = ScriptRun(
            module,
            call,
            variables_of_frames(frames),
            place,
            is_training,
            self.constructors,
            self.flags,
            self.files_loaded,
        )
        if given is None or call.targets is not None:  # With targets, the loss is inside the pass.
            return True
        self.tracker = OutputTracker(module, call, is_training, self.stopper.stop)
        try:
            result = self.tracker.run(*given)
        except Exception:  # Such as a kernel for a GPU. The outputs must then speak for themselves.
            return True
        self.stopper.stop_after(_SECONDS_TO_THE_LOSS)
        return Answer(result)


def _as_it_is_now(call: FirstCall) -> FirstCall:
    """Copy a call's ids and positions, which the script may overwrite, and note what it computed from its weights."""
    arguments = {name: value.clone() if is_ids(value) else value for name, value in call.arguments.items()}
    computed = (
        name
        for name, value in arguments.items()
        if any(isinstance(leaf, Tensor) and leaf.grad_fn is not None for leaf in tree_leaves(value))
    )
    return replace(call, arguments=arguments, computed=frozenset(computed))


def _is_callers(frame: FrameType) -> bool:
    is_ours = str(frame.f_globals.get("__name__")).startswith("kvport_")
    return is_users(frame.f_code.co_filename) and frame.f_code.co_name != "forward" and not is_ours


def _traceback(error: Exception) -> str:
    """Format the last frames of the user's own code, and the error."""
    ours = str(Path(__file__).parents[2])
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if is_users(frame.filename) and not frame.filename.startswith(ours)]
    return "".join([*traceback.format_list(own[-3:]), *traceback.format_exception_only(error)])[-3000:].rstrip() + "\n"


@contextmanager
def _as_main(script: Path) -> Iterator[ModuleType]:
    """Make the script `__main__`, with its own `model.py` or `config.py`, whatever this process has imported."""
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
