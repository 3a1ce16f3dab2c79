"""What must be right on this machine before its ranks can join: the GPUs, and the network interface."""

import ipaddress
import os
import socket
from pathlib import Path

import psutil
import torch
from accelerate.utils import parse_flag_from_env

from mtrobust.errors import InputError

__all__ = ["choose_network_interface", "require_usable_gpus", "torchrun_process"]

_NO_GPU = ("", "-1", "NoDevFiles")


def require_usable_gpus() -> None:
    """Or the job would train on the CPU, or with several ranks on one GPU."""
    if parse_flag_from_env("ACCELERATE_USE_CPU") or torch.distributed.is_initialized():
        return
    if not torch.accelerator.is_available():
        if given := _sign_of_gpus():
            build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built for CPUs"
            raise InputError(
                f"this job was given GPUs ({given}), but PyTorch {torch.__version__}, which {build}, finds none that "
                "it can use. Install the build that fits the driver, or set CUDA_VISIBLE_DEVICES='' for the CPU"
            )
        return
    n_ranks, n_gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.accelerator.device_count()
    if n_ranks > n_gpus and not torch.mps.is_available():
        raise InputError(f"this node has {n_ranks} ranks and {n_gpus} GPU(s): start one rank for each GPU")


def choose_network_interface() -> None:
    """gloo offers other nodes the address of this host's name, which on Debian and Ubuntu is often loopback.

    The interface by which the nodes' launchers have already met is one that works.
    """
    launcher = torchrun_process()
    if launcher is None or os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"]:
        return
    if "GLOO_SOCKET_IFNAME" in os.environ or not _is_named_as_loopback():
        return
    connections = [own for own in launcher.net_connections("tcp") if own.status == psutil.CONN_ESTABLISHED]
    addresses = {connection.laddr.ip.removeprefix("::ffff:") for connection in connections}
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address in addresses and not _is_loopback(entry.address) for entry in entries):
            os.environ["GLOO_SOCKET_IFNAME"] = name
            return


def torchrun_process() -> psutil.Process | None:
    """The launcher that started this rank, if it is torchrun, as `accelerate launch` is for several ranks."""
    parent = psutil.Process().parent() if "TORCHELASTIC_RUN_ID" in os.environ else None
    return parent if parent is not None and "TORCHELASTIC_RUN_ID" not in parent.environ() else None


def _sign_of_gpus() -> str | None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in _NO_GPU:
        return None
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return f"CUDA_VISIBLE_DEVICES={visible}"
    if count := int(os.environ.get("SLURM_GPUS_ON_NODE", 0)):
        return f"{count} by SLURM"
    # On a cluster's node, the GPUs may be other jobs'.
    files = sorted(Path("/dev").glob("nvidia[0-9]*")) if torch.version.cuda and "SLURM_JOB_ID" not in os.environ else []
    return str(files[0]) if files else None


def _is_named_as_loopback() -> bool:
    try:
        return _is_loopback(str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0]))
    except socket.gaierror:
        return True  # which gloo falls back to


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
