"""Run a function on CPU processes under a shipped Accelerate config, with the real DDP, FSDP 2 or DeepSpeed.

Accelerate sets the last two up only on GPUs, so this switches them on by hand. All traffic stays on loopback.
"""

import faulthandler
import multiprocessing
import os
import socket
import sys
import time
from unittest import mock

from accelerate import DistributedType
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import launch
from torch import distributed

SECONDS = 300  # Collectives that do not match hang, and do not fail.


def run_under(config, work, log):
    """Whether `work()` ends well in each process. Call it from one that has not yet computed with torch."""
    variables, ranks = _as_launched(config)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    fork, deadline = multiprocessing.get_context("fork"), time.monotonic() + SECONDS
    processes = [fork.Process(target=_rank, args=(rank, ranks, variables, work, log)) for rank in range(ranks)]
    for process in processes:
        process.start()
    while None in (codes := [process.exitcode for process in processes]) and not any(codes):
        if time.monotonic() > deadline:
            break
        time.sleep(0.1)
    for process in processes:
        process.kill()
    return codes == [0] * ranks


def _as_launched(config):
    """The variables that `accelerate launch` derives from the file, and how many processes stand in for its own."""
    place = ["--machine_rank", "0", "--main_process_ip", "127.0.0.1"]
    args, *_ = _validate_launch_command(launch_command_parser().parse_args(["--config_file", str(config), *place, "-"]))
    ranks = min(args.num_processes, 2)
    args.num_machines, args.num_processes = 1, ranks
    with mock.patch.object(launch, "is_port_in_use", return_value=False):
        if args.use_deepspeed:
            args.deepspeed_fields_from_accelerate_config = "zero_stage,gradient_accumulation_steps,gradient_clipping"
            variables = launch.prepare_deepspeed_cmd_env(args)[1]
        else:
            variables = launch.prepare_multi_gpu_env(args)
    return {name: value for name, value in variables.items() if name.startswith(("ACCELERATE_", "FSDP_"))}, ranks


def _reduce_scatter(output, input, op=distributed.ReduceOp.SUM, *args, **options):
    """Asked for a mean, torch 2.8's Gloo gives the sum. GPUs use NCCL instead."""
    if op == distributed.ReduceOp.AVG:
        input, op = input / distributed.get_world_size(), distributed.ReduceOp.SUM
    return distributed.distributed_c10d.reduce_scatter_tensor(output, input, op, *args, **options)


def _rank(rank, ranks, variables, work, log):
    sys.stdout = sys.stderr = log.open("a", buffering=1)
    faulthandler.dump_traceback_later(SECONDS - 5, file=sys.stderr)
    os.environ.update(variables, RANK=str(rank), WORLD_SIZE=str(ranks))
    os.environ.update({"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(ranks)} if ranks > 1 else {})
    if "ACCELERATE_USE_DEEPSPEED" in variables:
        import deepspeed

        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would compile an extension.
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    distributed.reduce_scatter_tensor = _reduce_scatter
    as_on_a_cpu = AcceleratorState.__init__

    def as_on_a_gpu(state, *args, **given):
        as_on_a_cpu(state, *args, **given)
        if state.distributed_type != DistributedType.MULTI_CPU:
            return
        if plugin := given.get("fsdp_plugin"):
            state.fsdp_plugin, state.distributed_type = plugin, DistributedType.FSDP
            if state._mixed_precision != "no":
                plugin.set_mixed_precision(state._mixed_precision)
        elif plugin := given.get("deepspeed_plugin"):
            state.deepspeed_plugins, state.distributed_type = plugin, DistributedType.DEEPSPEED
            plugin.set_mixed_precision(state._mixed_precision)
            plugin.select(_from_accelerator_state=True)
            state._mixed_precision = "no"
        PartialState._shared_state["distributed_type"] = state.distributed_type

    AcceleratorState.__init__ = as_on_a_gpu
    work()
