"""A real SLURM cluster on this host, in a network namespace that has only loopback.

srun and torchrun listen on every address whatever they are told, hence the namespace.
"""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

from launching import BIN, kill_tree, run

NODES = {"node1": 1, "node2": 1, "wide": 4}  # with their CPUs
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "unshare", "nsenter", "ip")


def why_unavailable():
    if absent := [program for program in PROGRAMS if not shutil.which(program)]:
        return f"needs SLURM and iproute2; {', '.join(absent)} not found"
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        return "needs root, to start SLURM's daemons in a network namespace"
    return None


def wait_until(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.1)
    return result


def _configuration(folder):
    host = socket.gethostname().split(".")[0]
    settings = {
        "ClusterName": "mtrobust",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmUser": "root",
        "AuthInfo": f"socket={folder}/munge.socket,cred_expire=5",  # a requeued job waits for its credential to expire
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": folder / "spool-%n",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "%n.pid",
        "ProctrackType": "proctrack/linuxproc",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "REQUEUE",
        "MailProg": shutil.which("true"),
        "ReturnToService": 2,
    }
    lines = [f"{key}={value}" for key, value in settings.items()]
    for port, (node, n_cpus) in enumerate(NODES.items(), start=7001):
        lines.append(f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} CPUs={n_cpus}")
    for name, setting in {"normal": "Default=YES", "urgent": "PriorityTier=2", "gentle": "GraceTime=120"}.items():
        lines.append(f"PartitionName={name} Nodes=node[1-2] {setting}")
    lines.append("PartitionName=wide Nodes=wide")
    return "\n".join(lines) + "\n"


class Cluster:
    def __init__(self, folder, namespace_pid):
        self.enter = ["nsenter", "--net", "--target", str(namespace_pid)]
        self.env = {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "CUDA_VISIBLE_DEVICES": "",
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        }

    def __call__(self, *command, **options):
        return run([*self.enter, *command], env=self.env, **options).stdout.strip()

    def job(self, job_id):
        return dict(field.split("=", 1) for field in self("scontrol", "show", "job", job_id).split() if "=" in field)

    def wait_for_end(self, job_id):
        def ended():
            job = self.job(job_id)
            return job["JobState"] in ("COMPLETED", "FAILED", "CANCELLED") and job

        return wait_until(ended, f"job {job_id} to end")


@contextmanager
def running_cluster(folder):
    (folder / "slurm.conf").write_text(_configuration(folder))
    (folder / "state").mkdir()
    key = folder / "munge.key"
    key.touch(0o600)
    key.write_bytes(os.urandom(64))
    # With 127.0.0.1 as the only address, glibc resolves no name to IPv4.
    set_up = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && echo ready && exec sleep infinity"
    processes = [subprocess.Popen(["unshare", "--net", "sh", "-c", set_up], stdout=subprocess.PIPE)]
    processes[0].stdout.readline()
    cluster = Cluster(folder, processes[0].pid)

    def daemon(*command):
        with (folder / "daemons.log").open("a") as log:
            options = {"env": os.environ | cluster.env, "stdout": log, "stderr": log}
            processes.append(subprocess.Popen([*cluster.enter, *command], **options))

    try:
        files = {"key-file": key, "socket": "munge.socket", "pid-file": "munge.pid", "seed-file": "munge.seed"}
        daemon("munged", "--foreground", "--force", *(f"--{option}={folder / name}" for option, name in files.items()))
        wait_until((folder / "munge.socket").exists, "munge")
        daemon("slurmctld", "-D")
        for node in NODES:
            (folder / f"spool-{node}").mkdir()
            daemon("slurmd", "-D", "-N", node)
        idle = ["sinfo", "--noheader", "--partition=normal", "--states=idle", "--format=%D"]
        wait_until(lambda: cluster(*idle, check=False) == "2", "two idle nodes", seconds=60)
        yield cluster
    finally:
        if len(processes) == 3 + len(NODES):
            cluster("scancel", "--user=root", "--signal=KILL", "--full", check=False)
        for process in reversed(processes):
            kill_tree(process)
            process.wait()
