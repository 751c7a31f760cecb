"""Multi-process jobs for the tests. Starting one is slow, so each runs a whole module of checks.

`python jobs.py FOLDER MODULE...` is one rank: it runs each function named `check_*`, and writes
what became of it to FOLDER. All connections are over loopback.
"""

import faulthandler
import importlib
import json
import os
import re
import socket
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples" / "distributed"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(*command, env=None):
    from commands import environment

    return subprocess.Popen(
        list(map(str, command)),
        env=environment(**LOOPBACK, **(env or {})),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(processes, timeout=900):
    """Each process's exit status and output."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(len(processes)) as pool:
        try:
            texts = list(pool.map(lambda each: each.communicate(timeout=timeout)[0], processes))
        finally:
            for process in processes:
                process.terminate()
    return [(process.returncode, text) for process, text in zip(processes, texts, strict=True)]


def ranks(size, *arguments, check="error", options=()):
    """Runs a script on each rank, with torchrun's variables but not its cost."""
    shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, "-m", "npusim", "run", "--devices", size, "--check", check, *options]
    environments = [shared | {"RANK": str(n), "LOCAL_RANK": str(n)} for n in range(size)]
    return finish([start(*command, *arguments, env=env) for env in environments])


def torchrun(size, *arguments, options=(), port=None):
    """Starts one node."""
    npusim = [sys.executable, "-m", "npusim", "exec", "--devices", size, "--check", "error"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", size]
    address = ["--master-addr", "127.0.0.1", "--master-port", port or free_port()]
    return start(*npusim, *options, "--", *launcher, *address, *arguments)


def names(*modules):
    sources = {module: (HERE / f"{module}.py").read_text() for module in modules}
    return [
        f"{module}.{name}"
        for module, source in sources.items()
        for name in re.findall(r"^def (check_\w+)", source, re.MULTILINE)
    ]


class Outcomes:
    def __init__(self, folder, size, *modules):
        self.endings = ranks(size, __file__, folder, *modules)
        files = [folder / f"{rank}.json" for rank in range(size)]
        self.by_rank = [json.loads(file.read_text()) if file.exists() else {} for file in files]

    def verify(self, name):
        for outcomes, (_, output) in zip(self.by_rank, self.endings, strict=True):
            assert name in outcomes, f"the job ended early:\n{output[-3000:]}"
        failures = [outcomes[name] for outcomes in self.by_rank if outcomes[name]]
        assert not failures, "\n".join(failures)


def _run_checks(folder, *modules):
    import torch
    import torch.distributed as dist

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.npu.set_device(rank)
    dist.init_process_group("hccl", timeout=timedelta(seconds=120))
    outcomes = {}
    for name in names(*modules):
        if not re.search(os.environ.get("ONLY_CHECKS", ""), name):
            continue
        module, function = name.split(".")
        faulthandler.dump_traceback_later(300, exit=True)
        try:
            torch.manual_seed(0)
            getattr(importlib.import_module(module), function)(rank, size)
            torch.npu.synchronize()
            outcomes[name] = ""
        except BaseException:
            outcomes[name] = f"rank {rank}: {traceback.format_exc()}"
        Path(folder, f"{rank}.json").write_text(json.dumps(outcomes))
        # Through the store, which still works if a failure has left the ranks out of step.
        store = dist.distributed_c10d._get_default_store()
        store.set(f"{name}/{rank}", outcomes[name][:1])
        if any(store.get(f"{name}/{other}") for other in range(size)):
            dist.group.WORLD.abort()
            dist.destroy_process_group()
            fresh, timeout = dist.PrefixStore(name, store), timedelta(seconds=120)
            dist.init_process_group("hccl", None, timeout, size, rank, fresh)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _run_checks(*sys.argv[1:])
