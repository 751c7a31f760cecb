"""Builds a C++ extension against the installed torch, once, into a cache. Never imports torch.

A wheel from `npusim wheel` holds files of that cache under the same names, so they match in the
same way.

torch.utils.cpp_extension.load will not do: its cache ignores the torch version, and its lock file
outlives a killed build (pytorch/pytorch#189245).
"""

import contextlib
import fcntl
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

CSRC = Path(__file__).parent / "csrc"
OLDEST_TORCH, NEWEST_TORCH = (2, 7), (2, 14)
WHEEL_PACKAGE = "npusim_core"
_PROGRESS_SECONDS = 5


class BuildError(RuntimeError):
    """The extension cannot be built or loaded."""


def cache_dir() -> Path:
    if chosen := os.environ.get("NPUSIM_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "npusim"


def find_compiler() -> list[str]:
    """The command that compiles C++: $CXX, or else the first of the usual names."""
    chosen = os.environ.get("CXX")
    try:
        candidates = [shlex.split(chosen)] if chosen else [["g++"], ["clang++"], ["c++"]]
    except ValueError as error:
        raise BuildError(f"CXX is not a command: {error}") from None
    for command in candidates:
        if command and (path := shutil.which(command[0])):
            return [path, *command[1:]]
    cause = f"CXX is {chosen!r}, which was not found" if chosen else "none was found on PATH"
    raise BuildError(
        f"npusim needs a C++ compiler to build its core, but {cause}. Install g++ or clang++ "
        "(on Debian: apt-get install g++), set CXX, or install a wheel that `npusim wheel` has "
        "made on another machine."
    )


def _torch() -> tuple[Path, str, tuple[int, int]]:
    """torch's folder, the text that names its build, and its version."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise BuildError(f"npusim needs PyTorch, which is not installed for {sys.executable}.")
    root = Path(spec.origin).parent
    identity = (root / "version.py").read_text()
    found = re.search(r"__version__ = ['\"]((\d+)\.(\d+)[^'\"]*)", identity)
    version = (int(found[2]), int(found[3])) if found else (0, 0)
    if not OLDEST_TORCH <= version <= NEWEST_TORCH:
        raise BuildError(
            f"npusim supports torch 2.7.1 to 2.14, but {found[1] if found else 'an unknown one'} "
            "is installed."
        )
    return root, identity, version


def _flags() -> list[str]:
    standard = "c++20" if _torch()[2] >= (2, 11) else "c++17"
    extra = shlex.split(os.environ.get("NPUSIM_CXXFLAGS", ""))
    linking = ["-fPIC", "-fvisibility=hidden", "-fno-plt"]
    return [f"-std={standard}", "-O2", "-fopenmp-simd", "-DNDEBUG", *linking, "-w", *extra]


def _units(sources: Path) -> list[list[Path]]:
    """What is compiled together. torch's headers cost more than our code, so there are few."""
    if sources.is_file():
        return [[sources]]
    files = sorted(sources.rglob("*.cpp"))
    bindings = [file for file in files if file.parent.name == "python"]
    return [unit for unit in (bindings, [f for f in files if f not in bindings]) if unit]


def _file_name(name: str, sources: Path) -> str:
    root, identity, _ = _torch()
    library = root / "lib" / "libtorch_python.so"
    size = library.stat().st_size if library.exists() else 0  # Tells a wheel from a conda build.
    digest = hashlib.sha256(
        repr((identity, size, sysconfig.get_config_var("EXT_SUFFIX"), _flags())).encode()
    )
    for file in [sources] if sources.is_file() else sorted(sources.rglob("*")):
        if file.suffix in (".cpp", ".h"):
            digest.update(file.name.encode() + file.read_bytes())
    return f"{name}-{digest.hexdigest()[:24]}.so"


def _checksum(content: bytes) -> bytes:
    return b"npusim" + zlib.crc32(content).to_bytes(4, "big")


def _intact(library: Path) -> bool:
    """Loading a truncated library kills the process, so each ends with its checksum."""
    try:
        content = library.read_bytes()
    except OSError:
        return False
    return content[-10:] == _checksum(content[:-10])


def _spare_dir() -> Path:
    return Path(tempfile.gettempdir()) / f"npusim-{os.getuid()}"


def _is_private(folder: Path) -> bool:
    """Code is loaded from there, so nobody else may have made it or be able to write to it."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    return status.st_uid == os.getuid() and not status.st_mode & 0o022


def _wheel_dir() -> Path | None:
    spec = importlib.util.find_spec(WHEEL_PACKAGE)
    return Path(spec.origin).parent if spec and spec.origin else None


def _find(file_name: str, use_wheel: bool = True) -> Path | None:
    """The wheel comes last, so that a build can replace a library that this system cannot load."""
    if _intact(library := cache_dir() / file_name):
        return library
    if _is_private(_spare_dir()) and _intact(spare := _spare_dir() / file_name):
        return spare
    wheel = _wheel_dir() if use_wheel else None
    return wheel / file_name if wheel and _intact(wheel / file_name) else None


def _say(text: str) -> None:
    if sys.stderr is not None:
        print(f"npusim: {text}", file=sys.stderr, flush=True)


def _open_lock(file_name: str) -> tuple[Path, int]:
    def lock_in(folder: Path, mode: int) -> tuple[Path, int]:
        folder.mkdir(mode, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return folder, os.open(folder / f"{file_name}.lock", os.O_RDWR | os.O_CREAT, 0o666)

    try:
        return lock_in(cache_dir(), 0o777)
    except OSError as error:
        problem = f"cannot write to the cache {cache_dir()} ({error.strerror})"
    with contextlib.suppress(OSError):
        _spare_dir().mkdir(0o700, exist_ok=True)
        if _is_private(_spare_dir()):
            _say(f"{problem}; using {_spare_dir()}. NPUSIM_CACHE_DIR chooses another.")
            return lock_in(_spare_dir(), 0o700)
    raise BuildError(f"npusim {problem}. Set NPUSIM_CACHE_DIR to a writable folder.")


@contextlib.contextmanager
def _locked_cache(file_name: str) -> Iterator[Path]:
    """The kernel drops the lock when its holder dies, so a killed build blocks nobody."""
    folder, lock = _open_lock(file_name)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _say("waiting for another process, which is building the same code")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder
    finally:
        os.close(lock)


def _run_all(commands: list[list[str]], work: Path, started: float) -> None:
    logs = [work / f"{index}.log" for index in range(len(commands))]
    running: list[subprocess.Popen[bytes]] = []
    try:
        for command, log in zip(commands, logs, strict=True):
            with log.open("wb") as output:
                running.append(
                    subprocess.Popen(
                        command, stdin=subprocess.DEVNULL, stdout=output, stderr=output
                    )
                )
        for process, log in zip(running, logs, strict=True):
            while process.poll() is None:
                try:
                    process.wait(_PROGRESS_SECONDS)
                except subprocess.TimeoutExpired:
                    done = sum(other.poll() is not None for other in running)
                    elapsed = time.monotonic() - started
                    _say(f"building, {elapsed:.0f} s: {done} of {len(running)} parts done")
            if process.returncode:
                raise BuildError(
                    f"npusim could not build its C++ code: the compiler {commands[0][0]} exited "
                    f"with status {process.returncode}.\n{log.read_text(errors='replace')[:6000]}"
                )
    finally:
        for process in running:
            process.kill()
            process.wait()


def _compile(sources: Path, work: Path) -> Path:
    started = time.monotonic()
    compiler = [*find_compiler(), *_flags()]
    root = _torch()[0]
    python_headers = Path(sysconfig.get_path("include"))
    if not (python_headers / "Python.h").exists():
        raise BuildError(
            f"npusim needs Python's headers, which are not in {python_headers}. Install them (on "
            "Debian: apt-get install python3-dev)."
        )
    includes = [root / "include", root / "include/torch/csrc/api/include", python_headers]
    libraries = [root / "lib"]
    if (Path(sys.base_prefix) / "conda-meta").is_dir():  # conda keeps pybind11 and libtorch there.
        shared = Path(sys.base_prefix) / "include"
        includes += [shared, shared / "torch/csrc/api/include"]
        libraries.append(Path(sys.base_prefix) / "lib")
    commands, objects = [], []
    for index, files in enumerate(_units(sources)):
        unit = work / f"unit{index}.cpp"
        home = sources if sources.is_dir() else sources.parent
        unit.write_text("".join(f"#include <{file.relative_to(home)}>\n" for file in files))
        objects.append(str(unit.with_suffix(".o")))
        paths = [f"-I{path}" for path in (home, *includes)]
        commands.append([*compiler, *paths, "-c", str(unit), "-o", objects[-1]])
    _run_all(commands, work, started)
    library = work / "library.so"
    link = [*compiler, "-shared", *objects, *(f"-L{path}" for path in libraries)]
    link += ["-lc10", "-ltorch_cpu", "-ltorch_python", "-o", str(library)]
    _run_all([link], work, started)
    content = library.read_bytes()
    library.write_bytes(content + _checksum(content))
    _say(f"built in {time.monotonic() - started:.0f} s")
    return library


def is_built(name: str = "core", sources: Path = CSRC) -> bool:
    return _find(_file_name(name, sources)) is not None


def ensure_built(name: str = "core", sources: Path = CSRC, use_wheel: bool = True) -> Path:
    """The library for the installed torch, built now if need be. `sources`: a folder or a file."""
    file_name = _file_name(name, sources)
    if found := _find(file_name, use_wheel):
        return found
    if use_wheel and (wheel := _wheel_dir()):
        _say(
            f"the wheel in {wheel} is not used: its {name} is damaged, or was built for another "
            "torch, Python, npusim or NPUSIM_CXXFLAGS"
        )
    with _locked_cache(file_name) as folder:
        if found := _find(file_name, use_wheel):
            return found
        find_compiler()
        _say(f"building the {name} for this torch; this happens once and takes about a minute")
        for stale in folder.glob(f"{file_name}.build*"):
            shutil.rmtree(stale, ignore_errors=True)
        try:
            with tempfile.TemporaryDirectory(prefix=f"{file_name}.build", dir=folder) as work:
                return _compile(sources, Path(work)).replace(folder / file_name)
        except OSError as error:
            raise BuildError(f"npusim could not build in {folder}: {error}") from error


def _import(name: str, library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, library)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    except ImportError as error:
        raise BuildError(f"npusim could not load {library}: {error}") from error


def load(name: str = "core", sources: Path = CSRC) -> ModuleType:
    """Imports the library. torch must have been imported, since its libraries are needed."""
    library = ensure_built(name, sources)
    try:
        return _import(name, library)
    except BuildError as error:
        if library.parent != _wheel_dir():
            raise
        _say(f"the wheel may be from a newer Linux than this one: {error.__cause__}")
    return _import(name, ensure_built(name, sources, use_wheel=False))
