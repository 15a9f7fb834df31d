"""Hosts made of namespaces. The test runs in namespaces of its own, so all that it starts ends with
it, and nothing that it sends can leave."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from case import ENV, GDACTL, skip
from jobs import SUBJECT, TIMEOUT, by_rank, wait_for

ENV["PATH"] = os.environ["PATH"] = os.environ["PATH"] + ":/usr/sbin:/sbin"
ENV |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
# Open MPI and PMIx keep memory until the end, and are not ours to check.
ENV["ASAN_OPTIONS"] = ENV.get("ASAN_OPTIONS", "") + ":detect_leaks=0"


WITH_MPI = str(Path(SUBJECT).with_name("job-with-mpi"))


def sh(script):
    subprocess.run(["sh", "-ec", script], check=True)


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            skip(f"{program} is not installed")


def isolate(hosts):
    """Starts this test anew as the host `head`, at 10.77.0.254, and returns a private folder."""
    unshare = "unshare --net --mount --uts --pid --fork --mount-proc --kill-child".split()
    if os.getpid() != 1 and "TEST_ISOLATED" not in os.environ:
        need("unshare", "ip")
        trial = "ip link add one type veth peer name two; ip link add three type bridge"
        if os.geteuid() or subprocess.run([*unshare, "sh", "-ec", trial], check=False).returncode:
            skip("it takes root, and network namespaces with veth and bridges")
    if "TEST_ISOLATED" not in os.environ:
        # The shell is there to reap orphans.
        command = [*unshare, "sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-B", *sys.argv]
        os.execvpe("unshare", command, os.environ | {"TEST_ISOLATED": "1"})

    sh("mount -t tmpfs run /run; mkdir /run/sshd; hostname head; ip link set lo up")
    folder = Path(tempfile.mkdtemp(dir="/run"))
    folder.chmod(0o755)
    names = "".join(f"10.77.0.{i + 1} {host}\n" for i, host in enumerate(hosts))
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n10.77.0.254 head\n{names}")
    sh(f"""mount --bind {folder}/hosts /etc/hosts
        ip link add switch type bridge
        ip addr add 10.77.0.254/24 dev switch
        ip link set switch up""")
    for i, host in enumerate(hosts):
        sh(f"""ip netns add {host}
            ip link add to-{host} type veth peer name eth0 netns {host}
            ip link set to-{host} master switch up
            ip -n {host} addr add 10.77.0.{i + 1}/24 dev eth0
            ip -n {host} link set eth0 up
            ip -n {host} link set lo up""")
    return folder


def start_on(host, command, setup=":"):
    """Leaves a daemon running on the host, under the host's name."""
    enter = ["nsenter", f"--net=/run/netns/{host}", "unshare", "--uts", "--mount"]
    script = f'hostname {host}; {setup}; exec "$@"'
    subprocess.run([*enter, "sh", "-ec", script, "sh", *command], env=ENV, check=True)


def start_sshd(folder, hosts, setup=lambda _: ":"):
    """Returns the arguments with which ssh reaches the hosts."""
    key = folder / "key"
    sh(f"ssh-keygen -q -t ed25519 -N '' -f {key}")
    (folder / "sshd_config").write_text(f"""HostKey {key}
        AuthorizedKeysFile {key}.pub
        StrictModes no
        PidFile none
        KexAlgorithms curve25519-sha256
        SetEnv HOME={folder} ASAN_OPTIONS={ENV["ASAN_OPTIONS"]}\n""")
    (folder / "known").write_text(f"* {key.with_suffix('.pub').read_text()}")
    (folder / "ssh_config").write_text(f"IdentityFile {key}\nUserKnownHostsFile {folder}/known\n")
    for host in hosts:
        start_on(host, [shutil.which("sshd"), "-f", folder / "sshd_config"], setup(host))
    arguments = ["-F", str(folder / "ssh_config")]
    for host in hosts:
        trial = ["ssh", *arguments, "-o", "BatchMode=yes", host, "true"]
        wait_for(lambda trial=trial: not subprocess.run(trial, check=False).returncode, "sshd")
    return arguments


def run_on_live_hosts(case, ranks, before=(), **keys):
    """Returns each rank's host, and each dead host's number of ranks with the reason."""
    job = case.job(ranks, ["sh", "-c", "echo $(hostname) of $WORLD_SIZE"], **keys)
    program = Path(SUBJECT).with_name("job-live-hosts")
    output = case.run_program(*before, program, GDACTL, job, timeout=TIMEOUT).stdout
    case.nothing_is_left()
    return by_rank(output, ""), dict(re.findall(r"(?m)^dead (\S+) (.*)", output))
