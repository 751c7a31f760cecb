"""`run`, `exec`, `env` and `demo`: start a program with the device present."""

import argparse
import os
import shlex
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from npusim.activate import environment
from npusim.cli import options
from npusim.config import ConfigError


def register(commands: options.Commands) -> None:
    run = options.command(
        commands,
        "run",
        "run a Python program with the device present",
        usage="npusim run [options] (SCRIPT | -m MODULE | -c CODE) [ARGS]",
    )
    options.add_program(run)
    run.set_defaults(handler=lambda args: _become([sys.executable, *options.program(args)], args))

    execute = options.command(
        commands,
        "exec",
        "run any command with the device present",
        usage="npusim exec [options] -- COMMAND [ARGS]",
    )
    execute.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND")
    execute.set_defaults(handler=_exec)

    env = options.command(commands, "env", 'print shell exports, for eval "$(npusim env)"')
    env.set_defaults(handler=_env)

    demo = options.command(commands, "demo", "train and sample a small transformer on the device")
    demo.set_defaults(handler=lambda args: _become([sys.executable, "-m", "npusim.demo"], args))

    for parser in (run, execute, env, demo):
        options.add(parser)


def _exec(args: argparse.Namespace) -> int:
    if not (command := options.without_separator(args.words)) or not command[0]:
        raise ConfigError("give a command to run: npusim exec -- COMMAND")
    return _become(command, args)


def _env(args: argparse.Namespace) -> int:
    from npusim.report import store

    for name, value in environment(options.given(args)).items():
        # Each command of the shell is a run of its own.
        if name != store.RUN_VARIABLE:
            print(f"export {name}={shlex.quote(value)}")
    return 0


def _become(command: list[str], args: argparse.Namespace) -> int:
    """Replaces this process, so the exit status, signals and stdin are the program's own."""
    environ = os.environ | environment(options.given(args))
    # Python ignores these two, and an ignored signal stays ignored across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environ)
    except OSError as error:
        print(f"npusim: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


def _run_to_end(command: list[str], **more: Any) -> int:
    """A signal ends only the command, because what it has found so far is still wanted."""
    import subprocess

    process, terminated = None, False

    def pass_on(*_: object) -> None:
        nonlocal terminated
        terminated = True
        if process is not None:
            process.terminate()

    handlers = {signal.SIGTERM: signal.signal(signal.SIGTERM, pass_on)}
    try:
        try:
            process = subprocess.Popen(command, **more)
        except OSError as error:
            raise ConfigError(f"cannot run {command[0]!r}: {error.strerror}") from None
        if terminated:  # The signal came while the command was starting.
            process.terminate()
        # The terminal sends Ctrl-C to the command too.
        handlers[signal.SIGINT] = signal.signal(signal.SIGINT, lambda *_: None)
        return process.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def run_for_report(
    command: list[str], given: Mapping[str, object], **more: Any
) -> tuple[int, dict[str, Any]]:
    """Runs a command to its end. Returns its status (-N after signal N), and its report.

    The report is kept in a temporary file, whatever the settings say. `more` is for `Popen`.
    """
    import json
    import tempfile

    from npusim.report.store import QUIET_VARIABLE

    with tempfile.TemporaryDirectory(prefix="npusim-", ignore_cleanup_errors=True) as folder:
        report = Path(folder, "report.json")
        environ = os.environ | environment({**given, "report": report}) | {QUIET_VARIABLE: "1"}
        status = _run_to_end(command, env=environ, **more)
        return status, json.loads(report.read_text("utf-8"))
