"""`npusim audit` on real programs."""

import json
import signal
import subprocess
from types import SimpleNamespace

import pytest
from commands import NPUSIM, environment, npusim, write

from npusim import cli

LIBRARY = """
    import torch
    def invert(x):
        torch.cuda.is_available()
        return torch.linalg.inv(x)
"""
PROGRAM = """
    import multiprocessing, os, sys, types
    sys.path.append("env/site-packages")
    import torch, library
    def rank():
        os.environ["RANK"] = "1"
        torch.ones(2).npu().double(), os.kill(os.getpid(), 15)
    child = multiprocessing.get_context("fork").Process(target=rank)
    child.start(), child.join()
    x = torch.eye(8, device="cuda" if torch.cuda.is_available() else "npu")
    def read(): return x.sum().item()
    read(), read(), read(), read()
    for layer in [torch.nn.Linear(2, 2) for _ in range(4)]: layer.npu()
    pinned = torch.ones(8).pin_memory()
    torch.npu.set_sync_debug_mode(0)
    for _ in range(5):
        library.invert(x)
        x + torch.ones(8).npu()
        x + pinned.npu(non_blocking=True)
        read()
        x.nonzero()
    with torch.autocast("cuda"): x.long() @ x.long()
    torch.empty(4, device="npu").neg()
    for _ in range(3): torch.save(x + 1, os.devnull)
    for _ in range(3): torch.npu.synchronize()
    scaler, weight = torch.npu.amp.GradScaler(), torch.ones(2, device="npu", requires_grad=True)
    for _ in range(3):
        scaler.scale(weight.sum()).backward()
        scaler.unscale_(types.SimpleNamespace(param_groups=[{"params": [weight]}]))
        scaler.update()
    print("the end")
"""
CUDA_PROGRAM = """
    import torch
    assert torch.cuda.is_available()
    torch.cuda.manual_seed(0)
    torch.cuda.set_device("cuda:0")
    model = torch.nn.Linear(4, 4).cuda()
    x = torch.ones(4, 4).to("cuda")
    y = torch.ones(4, 4, device=torch.device("cuda", 0))
    assert isinstance(torch.cuda.Stream(), torch.cuda.Stream)
    torch.cuda.amp.GradScaler(), torch.cuda.amp.GradScaler(enabled=False)
    with torch.cuda.amp.autocast(): model(x)
    with torch.autocast(device_type="cuda"): model(y)
    x.long() @ y.long()
    torch.distributed.init_process_group("nccl", init_method="no such method")
"""


def audit(folder, program, *options, **more):
    write(folder / "train.py", program)
    write(folder / "pyproject.toml", "")
    done = npusim("audit", "--report", "r.json", *options, "train.py", cwd=folder, **more)
    report = json.loads((folder / "r.json").read_text())
    entries = report["audit"]["entries"]
    found = [(entry["kind"], entry["rule"], entry["line"]) for entry in entries]
    return SimpleNamespace(**vars(done), report=report, entries=entries, found=found)


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    write(folder / "env/site-packages/library.py", LIBRARY)
    return audit(folder, PROGRAM, "--check", "error")


def test_one_run_gives_the_whole_ranked_list(ran):
    assert ran.returncode == 1 and "the end\n" in ran.stdout
    assert ran.found == [
        ("fails", "matmul-dtype", 21),
        ("finding", "uninitialized-read", 22),
        ("differs", "cuda-autocast", 21),
        ("differs", "double-cast", 6),
        ("slow", "cpu-fallback", 4),
        ("slow", "wait-in-loop", 17),
        ("slow", "wait-in-loop", 10),
        ("slow", "wait-in-loop", 20),
        ("slow", "wait-in-loop", 24),
        ("slow", "wait-in-loop", 29),
    ]
    assert all(entry["fix"] and entry["source"] for entry in ran.entries)
    assert "\n1 call will fail, 1 hidden bug, 2 calls differ, 6 calls are slow.\n" in ran.stdout


def test_a_wait_has_its_count_and_the_remedy_for_its_cause(ran):
    upload, _, nonzero, _, scaler = waits = ran.entries[-5:]
    assert [entry["count"] for entry in waits] == [5, 5, 5, 3, 3] and "bfloat16" in scaler["fix"]
    assert "non_blocking" in upload["fix"] and "fixed size" in nonzero["fix"]


def test_a_problem_in_a_library_also_has_the_line_of_the_project(ran):
    assert "library.py:4, called from train.py:16\n    | return torch.linalg.inv(x)" in ran.stdout
    assert (ran.entries[4]["count"], ran.entries[4]["bytes"]) == (5, 5 * 8 * 8 * 4)


def test_a_killed_child_is_covered_and_no_process_prints_a_summary(ran):
    assert ran.entries[3]["ranks"] == [1] and "the last work of 1 may be missing" in ran.stdout
    assert "would refuse" not in ran.stderr and "advice:" not in ran.stderr


def test_a_cuda_program_is_run_again_and_each_of_its_cuda_lines_is_named(tmp_path):
    ran = audit(tmp_path, CUDA_PROGRAM)
    fails = [("fails", "cuda-only", line) for line in (4, 5, 6, 7, 8, 13)]
    differs = [("differs", "cuda-autocast", line) for line in (9, 10, 11)]
    assert ran.found == [
        ("fails", "matmul-dtype", 12),
        *fails,
        ("differs", "cuda-only", 2),
        *differs,
    ]
    assert {entry["count"] for entry in ran.entries} == {1}
    assert "The program stopped at train.py:13, with RuntimeError: No rendezvous" in ran.stdout
    assert ran.returncode == 1 and "run again with transfer_to_npu" in ran.stdout


@pytest.mark.slow
def test_a_program_that_chooses_the_cpu_is_not_called_clean(tmp_path):
    ran = audit(
        tmp_path, "import torch\ntorch.ones(2).to('cuda' if torch.cuda.is_available() else 'cpu')"
    )
    assert ran.found == [("differs", "cuda-only", 2)] and "Nothing ran on the NPU" in ran.stdout


@pytest.mark.slow
def test_with_transfer_to_npu_cuda_code_is_no_problem(tmp_path):
    program = "import torch\nwith torch.autocast('cuda'): torch.ones(2).cuda().sin()"
    ran = audit(tmp_path, program, env={"TORCH_TRANSFER_TO_NPU": "1"})
    assert (ran.returncode, ran.found) == (0, []) and "No problem was found." in ran.stdout


@pytest.mark.slow
def test_the_compilers_own_waits_are_left_out(tmp_path):
    program = """
        import torch
        def backend(graph, inputs):
            [inputs[0].sum().item() for _ in range(4)]
            return graph
        for size in range(2, 3): torch.compile(torch.sin, backend=backend)(torch.ones(size).npu())
    """
    assert audit(tmp_path, program).found == []


@pytest.mark.slow
def test_a_model_that_is_larger_than_the_host(tmp_path):
    program = """
        import torch
        q = torch.randn(1, 8, 16384, 128, device="npu")
        mask = torch.zeros(16384, 16384, device="npu")
        torch.nn.functional.scaled_dot_product_attention(q, q, q, attn_mask=mask).double()
    """
    ran = audit(tmp_path, program, "--weightless")
    assert ran.found == [("differs", "double-cast", 4), ("slow", "sdpa-plain-formula", 4)]
    assert ran.returncode == 0 and ran.entries[1]["bytes"] >= 64 << 20


@pytest.mark.slow
def test_each_chip_has_its_own_problems(tmp_path):
    ran = audit(tmp_path, "import torch\ntorch.ones(2).npu().bfloat16()", "--chip", "A2,310P")
    assert [entry["chips"] for entry in ran.entries] == [{"Ascend310P3": 1}]


def test_each_chip_runs_once_and_a_failing_command_fails_the_audit(capfd):
    command = ["sh", "-c", "echo $NPUSIM_CHIP $NPUSIM_KEEP_GOING; test $NPUSIM_CHIP != 310P"]
    assert cli.main(["audit", "--chip", "A2, 310P,910B4,", "--", *command]) == 1
    printed = capfd.readouterr().out
    assert printed.startswith("910B4 True\n310P True\n\n")
    assert "On Ascend310P3, the program ended with status 1." in printed


def test_an_interrupt_ends_the_audit_with_what_it_has():
    command = [*NPUSIM, "audit", "--chip", "A2,A3", "--", "sh", "-c", "echo ready; exec cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(), **pipes) as process:
        assert process.stdout.readline() == "ready\n"
        process.stdin.write("running\n")
        process.stdin.flush()
        assert process.stdout.readline() == "running\n"
        process.terminate()
        printed = process.stdout.read()
    assert process.returncode == 128 + signal.SIGTERM
    assert "ready" not in printed and "ended by signal 15" in printed


def test_a_signal_while_the_command_starts_ends_the_command(monkeypatch):
    start = subprocess.Popen

    def start_and_signal(*args, **kwargs):
        process = start(*args, **kwargs)
        signal.raise_signal(signal.SIGTERM)
        return process

    monkeypatch.setattr(subprocess, "Popen", start_and_signal)
    assert cli.main(["audit", "--", "sleep", "60"]) == 128 + signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("", "give a script"),
        ("missing.py", "no file 'missing.py'"),
        ("--chip A2,nothing -- touch ran", "nothing"),
        ("--chip , -- touch ran", "names no chip"),
        ("--sarif /proc/x/a.sarif -- touch ran", "cannot write"),
        ("--update-baseline -- touch ran", "needs --baseline"),
        ("--baseline b.json -- touch ran", "--update-baseline makes it"),
        ("--baseline b.json --update-baseline --report b.json -- touch ran", "different files"),
        ("--from r.json -- touch ran", "not both"),
        ("--from r.json", "cannot read the report"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(arguments, phrase, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["audit", *arguments.split()]) == 2
    assert phrase in capsys.readouterr().err and not list(tmp_path.iterdir())
