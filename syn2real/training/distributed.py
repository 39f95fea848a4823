"""Training one model in several processes. Rank 0 runs the command; the other ranks only join its fits.

Lightning's own launcher would rerun the whole command on every rank, and sends SIGKILL to rank 0 when another rank
dies, so that the MLflow run could not be marked or the cause reported.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import distributed

from syn2real.console import print_message
from syn2real.errors import InputError, format_error

CONTROL_TIMEOUT = timedelta(days=7)  # rank 0 may generate or evaluate for hours while the other ranks wait

type Task = Callable[[DistributedContext], None]


@dataclass(frozen=True)
class DistributedContext:
    """This process's position among the ranks. The default is a single process.

    Attributes:
        world_size: Number of ranks on all nodes.
        local_world_size: Number of ranks on each node.
        rank: This process's global rank.
        control_group: A gloo process group, which unlike NCCL detects at once that a rank has exited.
    """

    world_size: int = 1
    local_world_size: int = 1
    rank: int = 0
    control_group: Any = None

    def broadcast(self, task: Task | None) -> Task | None:
        """Return rank 0's task on every rank.

        Args:
            task: On rank 0, a picklable task, or None to make the other ranks exit. Ignored on the other ranks.
        """
        objects = [task]
        if self.world_size > 1:
            distributed.broadcast_object_list(objects, 0, self.control_group)
        return objects[0]

    def wait_for_ranks(self) -> None:
        """Block until every rank has called this, for up to `CONTROL_TIMEOUT`.

        Call it after long work on one rank. The others would otherwise wait in their next NCCL collective, which aborts
        the process after 10 minutes.
        """
        self.all_reduce_max(0)

    def all_reduce_max(self, *values: int) -> list[int]:
        """Return the maximum of each value over all ranks.

        Args:
            values: This rank's values.
        """
        tensor = torch.tensor(values)
        if self.world_size > 1:
            distributed.all_reduce(tensor, distributed.ReduceOp.MAX, self.control_group)
        return tensor.tolist()


class ExternalClusterEnvironment(LightningEnvironment):
    """Prevents Lightning from starting processes, and from reading ranks from a cluster's environment variables.

    Args:
        context: This process's rank.
    """

    creates_processes_externally = True

    def __init__(self, context: DistributedContext) -> None:
        super().__init__()
        self.context = context

    def global_rank(self) -> int:
        return self.context.rank

    def local_rank(self) -> int:
        return self.context.rank % self.context.local_world_size

    def node_rank(self) -> int:
        return self.context.rank // self.context.local_world_size

    def world_size(self) -> int:
        return self.context.world_size

    def teardown(self) -> None:
        """Do nothing: the base class deletes WORLD_SIZE from the environment."""


@contextmanager
def launch_distributed(device_count: int) -> Iterator[DistributedContext]:
    """Start or join the ranks, and yield on rank 0 alone. Under torchrun, the other ranks exit here after their tasks.

    Args:
        device_count: Number of ranks to start on this machine. It must be 1 under torchrun.
    """
    with ExitStack() as stack:
        context = DistributedContext()
        if distributed.is_torchelastic_launched():
            if device_count > 1:
                raise InputError("--devices: under torchrun, set --nproc-per-node instead")
            world_size, local_world_size, rank = (
                int(os.environ[name]) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "RANK")
            )
            _check_gpu_count(local_world_size)
            context = stack.enter_context(_join_process_group("env://", world_size, local_world_size, rank))
        elif device_count > 1:
            _check_gpu_count(device_count)
            init_method = stack.enter_context(_start_local_ranks(device_count))
            context = stack.enter_context(_join_process_group(init_method, device_count, device_count, 0))
        if context.rank:
            raise SystemExit(_run_tasks(context))
        yield context
        context.broadcast(None)


def run_local_rank() -> None:
    """The entry point of a process that `launch_distributed` started. Its arguments are in `sys.argv`."""

    def exit_with_parent() -> None:
        os.read(0, 1)  # returns when rank 0 closes the pipe
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    world_size, rank, thread_count = map(int, sys.argv[2:])
    torch.set_num_threads(thread_count)
    with _join_process_group(sys.argv[1], world_size, world_size, rank) as context:
        sys.exit(_run_tasks(context))


def _check_gpu_count(required_count: int) -> None:
    if 0 < torch.cuda.device_count() < required_count:
        raise InputError(
            f"--devices: {required_count} were requested, but this machine has {torch.cuda.device_count()} GPUs"
        )


@contextmanager
def _join_process_group(
    init_method: str, world_size: int, local_world_size: int, rank: int
) -> Iterator[DistributedContext]:
    if has_gpu := torch.cuda.is_available():
        torch.cuda.set_device(rank % local_world_size)
    distributed.init_process_group("nccl" if has_gpu else "gloo", init_method, world_size=world_size, rank=rank)
    try:
        yield DistributedContext(
            world_size, local_world_size, rank, distributed.new_group(backend="gloo", timeout=CONTROL_TIMEOUT)
        )
    finally:
        distributed.destroy_process_group()


@contextmanager
def _start_local_ranks(world_size: int) -> Iterator[str]:
    """Start ranks 1 and up, which share the cores and communicate over loopback. Yield their `init_method`."""
    thread_count, loopback = torch.get_num_threads(), socket.if_indextoname(1)
    interfaces = {name: loopback for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if name not in os.environ}
    with ExitStack() as stack:
        init_method = f"file://{Path(stack.enter_context(tempfile.TemporaryDirectory())) / 'rendezvous'}"
        os.environ.update(interfaces)
        stack.callback(lambda: [os.environ.pop(name) for name in interfaces])
        torch.set_num_threads(max(1, thread_count // world_size))
        stack.callback(torch.set_num_threads, thread_count)
        processes = []
        for rank in range(1, world_size):
            command = [sys.executable, "-c", f"from {__name__} import run_local_rank; run_local_rank()", init_method]
            command += map(str, (world_size, rank, torch.get_num_threads()))
            # In a new session, the process receives Ctrl-C only through rank 0.
            processes.append(
                stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
            )
            stack.callback(processes[-1].kill)
        try:
            yield init_method
        except RuntimeError as error:  # gloo raises this when a rank has exited
            for rank, process in enumerate(processes, 1):
                with suppress(subprocess.TimeoutExpired):
                    if process.wait(2) not in (0, 1):
                        raise InputError(f"Rank {rank} stopped with status {process.returncode}") from error
            raise


def _run_tasks(context: DistributedContext) -> int:
    """Run rank 0's tasks and return the exit status.

    After a signal this waits for rank 0 to exit, because torchrun kills all ranks when one exits.
    """
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    while True:
        try:
            task = context.broadcast(None)
        except RuntimeError:  # rank 0 has exited, and has reported the cause
            return 1
        if task is None:
            return 0
        try:
            task(context)
        except KeyboardInterrupt, SystemExit:
            continue
        except (InputError, OSError) as error:
            print_message(f"Rank {context.rank}: {format_error(error)}")
            return 2
