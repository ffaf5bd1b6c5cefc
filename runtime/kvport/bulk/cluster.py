"""Runs a job's blocks on Ray Data."""

import logging
import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvport.backend.providers import is_cuda
from kvport.backend.session import has_cuda
from kvport.bulk.crashes import Attempts, GuardedRunner
from kvport.bulk.runner import JobSpec
from kvport.bulk.source import InputBlock
from kvport_common.errors import KvportError

LOCAL = "local"
DEFAULT_THREADS = 4

_MAX_TASKS = 4096  # Ray keeps a record of each. Past this many blocks, a task takes several.


class RayActor:
    """A Ray actor. It loads the model once; Ray restarts it, and gives it its block again, if it dies."""

    def __init__(self, spec: JobSpec, attempts: Any) -> None:
        """Take the job, and the handle of its `Attempts` actor."""
        import ray

        self._runner = GuardedRunner(spec, lambda work, change: ray.get(attempts.count.remote(work, change)))

    def __call__(self, item: dict[str, Any]) -> dict[str, Any]:
        block = InputBlock(*(int(item[name]) for name in InputBlock._fields))
        try:
            return {"answers": self._runner.run(block), "error": ""}
        except KvportError as error:  # Raised, it would reach the user inside Ray's tracebacks.
            return {"answers": b"", "error": str(error)}


def run_on_ray(spec: JobSpec, blocks: list[InputBlock], address: str, workers: int | None) -> Iterator[bytes]:
    """Yield the blocks' output lines, in order."""
    with ExitStack() as stack:
        log_level = os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")  # Failures reach us as exceptions.
        stack.enter_context(_environment(RAY_USAGE_STATS_ENABLED="0", RAY_BACKEND_LOG_LEVEL=log_level))
        if address == LOCAL:
            stack.enter_context(_kept_local())
        import ray  # Reads the environment.

        stack.callback(ray.shutdown)
        try:
            _connect(address, (workers or 1) * (spec.placement.get("threads") or 1))
            for done in _dataset(spec, blocks, workers).iter_rows():
                if done["error"]:
                    raise KvportError(f"On a Ray worker: {done['error']}")
                yield from done["answers"].splitlines(keepends=True)
        except (ray.exceptions.RayError, ConnectionError) as error:
            cause = str(error).strip().splitlines()[-1]
            raise KvportError(f"Ray failed: {cause}\nOnce that is mended, --resume continues.") from error


def _connect(address: str, cpus_needed: int) -> None:
    import ray

    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address == LOCAL:
        options |= {"include_dashboard": False, "object_store_memory": 512 << 20}
        if cpus_needed > 1:
            options["num_cpus"] = max(cpus_needed, os.cpu_count() or 1)
    try:
        ray.init(address, **options)
    except ValueError as error:
        raise KvportError(f"Cannot use the Ray address {address}: {error}") from error


def _dataset(spec: JobSpec, blocks: list[InputBlock], workers: int | None) -> Any:
    """Build the dataset that maps each block to its output lines, on a pool of `RayActor`s."""
    import ray.data
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    placement, on_gpu = worker_placement(spec.placement, ray.cluster_resources().get("GPU", 0))
    workers, threads = _share_out(workers, spec.placement.get("threads"), on_gpu)
    beside_us = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    attempts = (
        ray.remote(Attempts)
        .options(num_cpus=0, max_restarts=-1, max_task_retries=-1, scheduling_strategy=beside_us)
        .remote()
    )
    items = [block._asdict() for block in blocks]
    return ray.data.from_items(items, override_num_blocks=min(len(items), _MAX_TASKS)).map(
        RayActor,
        fn_constructor_args=[replace(spec, placement=placement | {"threads": threads}), attempts],
        compute=ray.data.ActorPoolStrategy(size=min(workers, len(blocks))),
        num_cpus=threads,
        num_gpus=int(on_gpu),
    )


def worker_placement(placement: dict[str, Any], gpus: float) -> tuple[dict[str, Any], bool]:
    """Decide where each worker runs, and whether it needs a GPU. Ray shows it that one as the first."""
    device, provider = placement.get("device", "auto"), placement.get("provider")
    if is_cuda(device, provider):
        return placement | {"device": device.partition(":")[0]}, True
    if device != "auto" or provider is not None:
        return placement, False
    return (placement, True) if gpus and has_cuda() else (placement | {"device": "cpu"}, False)


def _share_out(workers: int | None, threads: int | None, on_gpu: bool) -> tuple[int, int]:
    """Choose the number of workers, and of threads for each. Asking for more than there is would wait for ever."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def room(threads: int) -> int:
        fits = [(int(node.get("CPU", 0)) // threads, int(node.get("GPU", 0))) for node in nodes]
        return sum(min(by_cpu, by_gpu) if on_gpu else by_cpu for by_cpu, by_gpu in fits)

    for each in [threads] if threads else range(DEFAULT_THREADS, 0, -1):
        if room(each) >= (workers or 1):
            return workers or room(each), each
    raise KvportError(
        f"The Ray cluster has room for {room(threads or 1)} workers. Each takes a CPU for each thread, and a GPU if it "
        "runs on CUDA. Change --workers, --threads or --device."
    )


@contextmanager
def _kept_local() -> Iterator[None]:
    """Make a cluster that Ray starts here listen on loopback, and ask nothing of the network.

    Even with usage statistics off, Ray asks the clouds' metadata addresses where it is running, unless the home folder
    has a cluster configuration. So it gets a home folder with an empty one.
    """
    with tempfile.TemporaryDirectory(prefix="kvport-ray-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}", encoding="utf-8")
        moved = {"HOME": home, "USERPROFILE": home, "PYTHONUSERBASE": site.getuserbase()}
        with _environment(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", **moved):  # Despite its name, on every system.
            yield


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
