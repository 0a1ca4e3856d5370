"""A single-node Slurm cluster on loopback, from Debian's packages."""

import getpass
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import tools

SECONDS_TO_START = 60


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _settings(home: Path) -> str:
    host, user = socket.gethostname().partition(".")[0], getpass.getuser()
    return f"""
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={_free_port()}
SlurmdPort={_free_port()}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@contextmanager
def cluster() -> Iterator[dict[str, str]]:
    """Yields the environment in which `sbatch` reaches it."""
    tools.debian_program("slurmctld", "slurm-wlm", "munge")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        home = Path(folder)
        home.chmod(0o755)
        (home / "slurm.conf").write_text(_settings(home))
        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(os.urandom(128))
        env = {**os.environ, "SLURM_CONF": str(home / "slurm.conf")}
        munge_files = [
            "socket=munge.socket",
            "key-file=munge.key",
            "pid-file=pid",
            "seed-file=seed",
        ]
        munge = [f"--{pair.replace('=', f'={home}/')}" for pair in munge_files]
        log = running.enter_context((home / "log").open("w"))

        def start(*command: str) -> None:
            daemon = subprocess.Popen(command, env=env, stdout=log, stderr=log)
            running.callback(daemon.wait)
            running.callback(daemon.terminate)

        def wait_until(*command: str) -> None:
            deadline = time.monotonic() + SECONDS_TO_START
            while not subprocess.run(command, env=env, capture_output=True).stdout:
                if time.monotonic() > deadline:
                    raise RuntimeError(f"Slurm did not start:\n{(home / 'log').read_text()}")
                time.sleep(0.3)

        start("munged", "--foreground", "--force", *munge)
        wait_until("munge", "--no-input", f"--socket={home}/munge.socket")
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_until("sinfo", "--noheader", "--states=idle", "--responding", "--format=%n")
        yield env
