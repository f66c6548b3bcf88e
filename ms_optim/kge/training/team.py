"""Runs jobs in worker processes, passes on what they report, and ends them all together.

Even a lone job gets a process: MindSpore fixes its device and threads once per process, and it
answers Ctrl-C during a graph by killing the process. Workers talk only through pipes, so one that
dies holds no lock and leaves no named object.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Protocol, TypeVar

from ms_optim.kge.training.interrupts import ENDING_SIGNALS
from ms_optim.support.signals import signals_held
from ms_optim.support.transaction import require_posix

_AT_BARRIER, _FINISHED, _HALT = "at the barrier", "finished", "halt"

_Shared = TypeVar("_Shared", contravariant=True)
_Event = TypeVar("_Event")


class WorkerError(ChildProcessError):
    pass


class HaltError(Exception):
    """Tells a job to report what it must and to end. It comes once, and no barrier opens again."""


class Link:
    """A worker's line to the process that started it. Either call may raise `HaltError`."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def report(self, event: object) -> None:
        self._pipe.send(event)
        if self._pipe.poll():
            self._receive()

    def barrier(self) -> bool:
        """Gives whether the workers are asked to stop."""
        self._pipe.send(_AT_BARRIER)
        return bool(self._receive())

    def _receive(self) -> object:
        answer = self._pipe.recv()
        if answer == _HALT:
            raise HaltError
        return answer


class Job(Protocol[_Shared]):
    def run(self, shared: _Shared, link: Link) -> None: ...


@dataclass(frozen=True)
class _Failure:
    cause: str


def run_jobs(
    jobs: Sequence[Job[_Shared]],
    shared: _Shared,
    listen: Callable[[int, _Event], object],
    environment: Mapping[str, str],
    should_stop: Callable[[], bool] = lambda: False,
) -> None:
    """Run each job in a worker, none of which outlives the call.

    `listen` hears their reports, and halts them all by returning True.
    """
    require_posix()
    context = multiprocessing.get_context("spawn")
    workers: list[BaseProcess] = []
    pipes: list[Connection] = []
    try:
        with signals_held(), _children_deaf_to_interrupts(), _exported(environment):
            for _ in jobs:
                ours, theirs = context.Pipe()
                pipes.append(ours)
                with theirs, _main_module_hidden():
                    process = context.Process(target=_work, args=(theirs, shared), daemon=True)
                    process.start()
                workers.append(process)
        # Not as arguments: `start` would wait for ever on a large one if the worker died.
        for index, job in enumerate(jobs):
            with _watching(index, workers):
                pipes[index].send(job)
        _serve(workers, pipes, listen, should_stop)
    finally:
        with signals_held():
            for worker in workers:
                worker.kill()
            for worker in workers:
                worker.join()
            for pipe in pipes:
                pipe.close()


@contextlib.contextmanager
def _children_deaf_to_interrupts() -> Iterator[None]:
    """Block Ctrl-C and the like, which reach a whole group, in children that start meanwhile."""
    resource_tracker.ensure_running()  # Starting it later would lift the mask.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _main_module_hidden() -> Iterator[None]:
    """A worker would run the user's script again, and needs nothing from it."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


@contextlib.contextmanager
def _exported(environment: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(environment)
    try:
        yield
    finally:
        for name in environment.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextlib.contextmanager
def _watching(index: int, workers: list[BaseProcess]) -> Iterator[None]:
    """Explains a broken pipe."""
    try:
        yield
    except (EOFError, OSError):
        worker = workers[index]
        worker.join(timeout=5)
        status = worker.exitcode
        fate = f"exited with status {status}"
        if status is not None and status < 0:
            fate = f"was killed by signal {-status} ({signal.strsignal(-status)})"
            fate += ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
        raise WorkerError(f"worker {index} (process {worker.pid}) {fate}") from None


def _serve(
    workers: list[BaseProcess],
    pipes: list[Connection],
    listen: Callable[[int, _Event], object],
    should_stop: Callable[[], bool],
) -> None:
    running, waiting, is_halted = dict(enumerate(pipes)), 0, False

    def tell_all(message: object) -> None:
        for index, pipe in running.items():
            with _watching(index, workers):
                pipe.send(message)

    while running:
        ready = wait(list(running.values()))
        for index in [index for index, pipe in running.items() if pipe in ready]:
            with _watching(index, workers):
                event = pipes[index].recv()
            if isinstance(event, _Failure):
                raise WorkerError(f"worker {index} failed: {event.cause}")
            if event == _FINISHED:
                del running[index]
            elif event == _AT_BARRIER:
                waiting += 1
            elif listen(index, event) and not is_halted:
                is_halted = True
                tell_all(_HALT)
        if running and waiting == len(running) and not is_halted:
            waiting = 0
            tell_all(should_stop())


def _work(pipe: Connection, shared: object) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        pipe.recv().run(shared, Link(pipe))
        outcome: object = _FINISHED
    except (ValueError, OSError, MemoryError) as error:
        outcome = _Failure(str(error) or type(error).__name__)
    except Exception:
        outcome = _Failure(traceback.format_exc().rstrip())
    with contextlib.suppress(OSError):
        pipe.send(outcome)
    os._exit(0)  # MindSpore's teardown takes a second, and keeps nothing that is needed.


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
