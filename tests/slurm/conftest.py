"""A real Slurm of two nodes without accounting, and an sshd, in network, mount and process namespaces of their own."""

import os
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests.helpers import ROOT, run, script

PROGRAMS = (ROOT / ".venv" / "slurm" / "usr").resolve()
SSH_PORT = 2222
IDLE = ["llm", "--gpu", "cpu", "--num-gpus", 1, "--launcher", "slurm", "--detach"]

SLURM_CONF = """\
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd-%n.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/slurmd-%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=4000
SchedulerParameters=batch_sched_delay=0
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=2
JobAcctGatherParams=OverMemoryKill
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
GresTypes=gpu
NodeName=n1 NodeAddr=127.0.0.1 NodeHostname=localhost Port=6821 CPUs=32 RealMemory=200000 Gres=gpu:h100:8
NodeName=n2 NodeAddr=127.0.0.2 NodeHostname=localhost Port=6822 CPUs=32 RealMemory=200000 Gres=gpu:h100:8
PartitionName=batch Nodes=n1,n2 Default=YES MaxTime=04:00:00 GraceTime=120
PartitionName=urgent Nodes=n2 PriorityTier=2
PartitionName=closed Nodes=n1 AllowAccounts=physics
PartitionName=retired Nodes=n1 State=DOWN
"""
START = """\
set -e
mount -t overlay overlay -o "lowerdir=$PROGRAMS:/usr" /usr
mount -t tmpfs tmpfs /run
ip link set lo up
ip addr add 127.0.0.2/8 dev lo
cd "$HOME"
# ssh finds the home folder in the password file.
{ echo "root:x:0:0::$HOME:/bin/bash"; echo "sshd:x:999:65534::/run/sshd:/bin/false"; } >passwd
mount --bind passwd /etc/passwd

for n in 0 1 2 3 4 5 6 7; do mknod "gpu$n" c 1 3; done
echo "Name=gpu Type=h100 File=$HOME/gpu[0-7]" >gres.conf
mkdir state .ssh /run/sshd
head -c 1024 /dev/urandom >munge.key
chmod 600 munge.key
munged --force --socket="$HOME/munge.socket" --key-file="$HOME/munge.key" \\
    --pid-file=/run/munge.pid --log-file="$HOME/munge.log" --seed-file=/run/munge.seed
slurmctld
slurmd -N n1
slurmd -N n2

for key in host_key .ssh/key; do ssh-keygen -q -t ed25519 -N "" -f $key; done
cp .ssh/key.pub .ssh/authorized_keys
echo "[127.0.0.1]:$SSH_PORT $(cat host_key.pub)" >.ssh/known_hosts
/usr/sbin/sshd -f /dev/null -h "$HOME/host_key" -p "$SSH_PORT" -o ListenAddress=127.0.0.1 -o StrictModes=no \\
    -o "SetEnv=SLURM_CONF=$SLURM_CONF" -o UsePAM=no

until [ "$(sinfo --noheader --partition=batch --states=idle --format=%D)" = 2 ]; do sleep 0.2; done
touch ready
while :; do sleep 1; done  # as process 1, the shell also reaps the orphans
"""


@dataclass
class Cluster:
    home: Path
    pid: int  # of a process inside

    @property
    def variables(self):
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SSH_", "XDG_"))}
        path = f"{kept['PATH']}:/usr/sbin"
        return kept | {"HOME": str(self.home), "SLURM_CONF": str(self.home / "slurm.conf"), "PATH": path}

    def inside(self, *command):
        return [
            "nsenter",
            f"--target={self.pid}",
            "--net",
            "--mount",
            "--pid",
            f"--wdns={self.home}",
            *map(str, command),
        ]

    def run(self, *command, **variables):
        return run(*self.inside(*command), env=self.variables | variables)

    def megarecipes(self, *arguments, **variables):
        variables = {"PYTHONPATH": str(ROOT)} | variables
        return self.run(script("flux")[0], "-m", "perf_scripts", *arguments, "--json", **variables)


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    assert PROGRAMS.exists(), "run scripts/fetch-slurm, as root"
    home = tmp_path_factory.mktemp("slurm")
    (home / "slurm.conf").write_text(SLURM_CONF.format(home=home))
    variables = Cluster(home, 0).variables | {"PROGRAMS": str(PROGRAMS), "SSH_PORT": str(SSH_PORT)}
    unshare = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    with open(home / "start.log", "w") as log:
        starter = psutil.Popen([*unshare, "bash", "-c", START], env=variables, stdout=log, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + 60
        while not (home / "ready").exists():
            logs = "".join(path.read_text()[-1500:] for path in home.glob("*.log"))
            assert starter.poll() is None and time.monotonic() < deadline, logs
            time.sleep(0.2)
        yield Cluster(home, starter.children()[0].pid)
    finally:
        starter.kill()  # and with it, everything in its process namespace
        starter.wait()


@pytest.fixture(scope="package")
def long_job(cluster):
    """Healthy until its limit of three minutes, with a command attached throughout. The other tests run meanwhile."""
    flags = [*IDLE[:-1], "--json", "--time-limit", 3, "--setup", "sleep 900", "--sbatch", "nodelist=n1"]
    command = cluster.inside(*script(*flags))
    attached = subprocess.Popen(command, env=cluster.variables, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    yield attached, time.time()
    attached.kill()
