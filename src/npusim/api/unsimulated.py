"""Names of torch_npu that npusim does not simulate.

A program may import one, as on hardware, and fails with an error that says so only if it uses it.
Source: Ascend/pytorch:test/torch_npu_schema.json, and the modules' own `__all__`.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from npusim.hardware.errors import not_simulated

# Modules of which nothing is simulated.
MODULES = {
    "torch_npu.npu._npugraph_conditional_nodes": """ControlFlowOpWarmupDispatchMode
        NPUGraphCaptureControlFlowOpDispatchMode""",
    "torch_npu.utils.profiler": "Profile",
    "torch_npu.utils.syncbatchnorm": "SyncBatchNorm",
}


class _Class(type):
    """Can be subclassed and given to `isinstance`. Its constructor and class methods raise."""

    _full_name: str

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        not_simulated(cls._full_name)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _placeholder(cls._full_name, name)


def _placeholder(owner: str, name: str) -> Any:
    doc = f"npusim does not simulate {owner}.{name}."
    if name.lstrip("_")[0].isupper():
        members = {"_full_name": f"{owner}.{name}", "__module__": owner, "__doc__": doc}
        return _Class(name, (), members)

    def function(*args: object, **kwargs: object) -> NoReturn:
        not_simulated(f"{owner}.{name}")

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def placeholders(module: str, names: str) -> dict[str, Any]:
    """For a stand-in's `globals()`. `module` is the name that the error gives it."""
    return {name: _placeholder(module, name) for name in names.split()}


class _Importer:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in MODULES:
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        names = placeholders(module.__name__, MODULES[module.__name__])
        vars(module).update(names, __all__=list(names))


def install() -> None:
    sys.meta_path.append(_Importer())  # type: ignore[arg-type]
