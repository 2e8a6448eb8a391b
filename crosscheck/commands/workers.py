"""Runs chunks in this process, in local processes, or on a Dask cluster."""

import math
import operator
import os
import pickle
from collections.abc import Container, Generator, Iterator, Mapping
from concurrent.futures import BrokenExecutor, CancelledError
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch

from crosscheck.commands.chunks import Chunk, PortableWork, Work, chunks_of, run_chunk
from crosscheck.commands.request import Request, Task, Workers
from crosscheck.commands.worker_start import follow
from crosscheck.common.devices import graph_on, usable_device
from crosscheck.common.layer_files import loaded_files
from crosscheck.common.terminal import note

if TYPE_CHECKING:
    from distributed import Client

CONNECT_SECONDS = 5
IDLE_SECONDS = 10  # after which a worker ends by itself, as on Windows it cannot see its parent die
_WORKER_DIED = "a worker died, perhaps out of memory; try fewer workers or a smaller --chunk-size"

Results = Iterator[dict[int, Any]]


def load_task(request: Request, workers: Workers, reach: float = 0.0) -> Task:
    """A cluster's device is on its workers, so each of them tests it before its first chunk."""
    if workers.scheduler is None:
        usable_device(request.device)
    return request.load(reach=reach)


def spread(
    work: Work,
    request: Request,
    task: Task,
    workers: Workers,
    finished: Container[int] = (),
    promise: Mapping[int, float] | None = None,
) -> AbstractContextManager[Results]:
    """Yields an iterator over each chunk's results by example, in the order that they finish.

    Chunks start in the order of their best `promise`. An example that has none comes first.
    """
    chunks = chunks_of(task, workers.chunk_size, finished, request.device)
    if promise:
        chunks.sort(key=lambda chunk: -max(promise.get(example, math.inf) for example in chunk[0]))
    if not chunks:
        return nullcontext(iter(()))
    if workers.scheduler is None and workers.jobs == 1:
        graph = graph_on(task.graph, torch.device(request.device))
        return nullcontext(run_chunk(work, request, graph, chunk) for chunk in chunks)
    portable = PortableWork(work, request, request.whole_network(), loaded_files())
    if workers.scheduler is None:
        return closing(_in_processes(portable, chunks, min(workers.jobs, len(chunks))))
    return _on_cluster(portable, chunks, workers.scheduler)


def _in_processes(
    work: PortableWork, chunks: list[Chunk], jobs: int
) -> Generator[dict[int, Any], None, None]:
    from joblib import Parallel, delayed, parallel_config

    # loky spawns its processes; after a fork, torch can hang and CUDA cannot start.
    with parallel_config("loky", inner_max_num_threads=max(1, torch.get_num_threads() // jobs)):
        parallel = Parallel(
            jobs,
            return_as="generator_unordered",
            batch_size=1,
            max_nbytes=None,
            idle_worker_timeout=IDLE_SECONDS,
            initializer=follow,
            initargs=(os.getpid(),),
        )
    try:
        yield from parallel(map(delayed(work), chunks))
    except BrokenExecutor:
        raise ChildProcessError(_WORKER_DIED) from None


@contextmanager
def _on_cluster(work: PortableWork, chunks: list[Chunk], address: str) -> Iterator[Results]:
    try:
        import dask
        from distributed import Client
    except ImportError:
        raise ValueError(
            "--scheduler needs Dask, which is not installed; run: pip install 'dask[distributed]'"
        ) from None
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"cannot reach a Dask scheduler at {address!r} ({error}); "
            "start one with 'dask scheduler', and give its address as tcp://HOST:PORT"
        ) from None
    # The data is sent with the tasks on purpose: scattered data would die with its worker.
    with (
        closing(client),
        dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}),
    ):
        yield _gather(client, work, chunks)


def _gather(client: "Client", work: PortableWork, chunks: list[Chunk]) -> Results:
    from distributed import KilledWorker, as_completed

    if not client.nthreads():
        note("the cluster has no workers yet; waiting for one")
    try:
        # Sent once, and as bytes, so that the scheduler need not import torch.
        shared = client.submit(pickle.loads, pickle.dumps(work), pure=False)
        futures = [client.submit(operator.call, shared, chunk, pure=False) for chunk in chunks]
        for future in as_completed(futures, loop=client.loop):
            yield future.result()
    except ImportError as error:
        raise ValueError(
            f"a worker cannot run dualcheck ({error}); install the same version on every worker"
        ) from None
    except KilledWorker:
        raise ChildProcessError(_WORKER_DIED) from None
    except (CancelledError, OSError):
        raise ChildProcessError("the Dask scheduler was lost; restart it and run again") from None
