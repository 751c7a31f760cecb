"""Makes torch_npu's names and arguments those of the selected release.

Every operator of the reference release stays registered, because npusim's own code calls some that
an older release lacks. So the checks are made where a program looks a name up.
"""

import dis
import functools
import sys
from collections.abc import Iterable
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import torch

from npusim import hardware
from npusim.api import unsimulated
from npusim.hardware import gate, releases
from npusim.hardware.errors import Failure
from npusim.hardware.registry import declare
from npusim.hardware.rule import Rule, Witness

_SCHEMAS = "Ascend/op-plugin:op_plugin/config/op_plugin_functions.yaml"
_NAME = declare(
    Rule(
        "release-name",
        what="An older release of torch_npu lacks the operators and functions that came after it.",
        sources=(_SCHEMAS, "Ascend/pytorch:torch_npu/npu/__init__.py"),
        remedy="Use a newer torch_npu, or test for the name with hasattr before you use it.",
        witness=Witness.varying("torch_npu.$", "npu_gelu_mul", "npu_gelu", torch_npu="2.7.1"),
    )
)
_ARGUMENT = declare(
    Rule(
        "release-argument",
        what="In an older release of torch_npu, an operator lacks the arguments that came later.",
        sources=(_SCHEMAS,),
        remedy="Use a newer torch_npu, or pass only the arguments that the declaration shows.",
        witness=Witness.varying(
            "torch_npu.npu_rotary_mul(x, x, x$)",
            ", rotate=None",
            "",
            setup="x = torch.ones(1, 2, 2, 64).npu()",
            torch_npu="2.7.1",
        ),
    )
)
_OURS = ("npusim", "torch_npu")


def _operator(schema: str) -> str:
    """The name in a schema, without its namespace and its overload."""
    return schema.partition("(")[0].partition("::")[2].partition(".")[0]


def _package(frame: FrameType) -> str:
    if frame.f_code.co_filename.startswith("<eval_with_key>"):  # The code of a traced graph.
        return "torch"
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _refuse_name(message: str, caller: FrameType) -> None:
    """A program that only asks, with hasattr or getattr, gets the answer and no refusal."""
    instruction = dis.opname[caller.f_code.co_code[caller.f_lasti]]
    if instruction.startswith("CALL") or instruction == "PRECALL":
        if not gate.is_lifted(_NAME):
            raise AttributeError(message)
        return
    remedy = f"torch_npu {hardware.target().release.version} does not have it. {_NAME.remedy}"
    gate.refuse(_NAME, Failure(message, AttributeError)._replace(remedy=remedy))


class _Signature(NamedTuple):
    """One overload of the release, and how to say the same to the reference's overload."""

    declaration: str
    positional: tuple[str, ...]
    renamed: dict[str, str]
    """For every argument, its name in the reference."""
    in_place: int
    """So many leading arguments have the same position in both."""


def _signature(theirs: torch.FunctionSchema, ours: torch.FunctionSchema) -> _Signature:
    old, new = ([each.name for each in schema.arguments] for schema in (theirs, ours))
    renamed = {name: name for name in old}
    renamed |= {a: b for a, b in zip(old, new, strict=False) if a not in new and b not in old}
    positional = tuple(each.name for each in theirs.arguments if not each.kwarg_only)
    same = [
        renamed[name] == each.name and not each.kwarg_only
        for name, each in zip(positional, ours.arguments, strict=False)
    ]
    return _Signature(str(theirs), positional, renamed, [*same, False].index(False))


class _OlderOperator:
    """Takes the release's arguments, by their names and positions, and calls our operator."""

    def __init__(self, packet: Any, signatures: list[_Signature]) -> None:
        self._packet, self._signatures = packet, signatures

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_packet"), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for _, positional, renamed, in_place in self._signatures:
            if len(args) <= len(positional) and all(key in renamed for key in kwargs):
                moved = {renamed[positional[i]]: args[i] for i in range(in_place, len(args))}
                named = {renamed[key]: value for key, value in kwargs.items()}
                return self._packet(*args[:in_place], **moved, **named)
        gate.refuse(_ARGUMENT, Failure(self._fault(args, kwargs)))
        return self._packet(*args, **kwargs)

    def _fault(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """In the words of torch's own parser of arguments."""
        declaration, positional, known, _ = self._signatures[0]
        name, given = self._packet._qualified_op_name, len(args) + len(kwargs)
        if given > len(known):
            fault = f"{name}() expected at most {len(known)} argument(s) "
            fault += f"but received {given} argument(s)."
        elif len(args) > len(positional):
            fault = f"{name}() takes {len(positional)} positional argument(s) "
            fault += f"but {len(args)} was/were given."
        else:
            unknown = next(key for key in kwargs if key not in known)
            fault = f"Unknown keyword argument '{unknown}' for operator '{name}'."
        return f"{fault} Declaration: {declaration}"


class Operators:
    """The operators that the module torch_npu has in the selected release."""

    def __init__(self, namespaces: dict[str, Any], overloads: Iterable[str]) -> None:
        """`namespaces` says where each of the reference's operators is in torch.ops."""
        self._namespaces = namespaces
        self._table = table = releases.differences(hardware.target().release.version)
        self.lacking = {_operator(name) for name in table.lacks if "::" in name}
        if self.lacking:  # An operator is there if one of its overloads is.
            kept = (n for n in overloads if n.startswith("npu::") and n not in table.lacks)
            self.lacking -= {_operator(name) for name in kept}
        self._changed = {_operator(schema) for schema in table.changed}
        self._added = {_operator(schema) for schema in table.added} - namespaces.keys()
        self._older = functools.cache(self._make_older)

    def __contains__(self, name: str) -> bool:
        return name in self._namespaces or name in self._added

    def names(self) -> set[str]:
        return (self._namespaces.keys() | self._added) - self.lacking

    def look_up(self, name: str, module: dict[str, Any], caller: FrameType) -> Any:
        """What needs no check is stored in `module`, so that it is looked up only once."""
        if name in self._added:
            return module.setdefault(name, unsimulated.placeholders("torch_npu", name)[name])
        packet = getattr(self._namespaces[name], name)
        if packet.__doc__ is None:
            packet.__doc__ = "\n".join(map(str, packet._schemas.values()))
        if name not in self.lacking and name not in self._changed:
            return module.setdefault(name, packet)
        if _package(caller) in _OURS:
            return packet
        if name in self._changed:
            return self._older(packet)
        _refuse_name(f"module 'torch_npu' has no attribute {name!r}", caller)
        return packet

    def _make_older(self, packet: Any) -> _OlderOperator:
        changed = {schema.partition("(")[0]: schema for schema in self._table.changed}
        signatures = []
        for overload in packet.overloads():
            ours = getattr(packet, overload)._schema
            name = f"{ours.name}.{ours.overload_name}".rstrip(".")
            if name not in self._table.lacks:
                theirs = torch._C.parse_schema(changed[name]) if name in changed else ours
                signatures.append(_signature(theirs, ours))
        return _OlderOperator(packet, signatures)


def _hide(owner: ModuleType, names: set[str], message: str) -> None:
    """Makes these attributes missing, except for torch's code and ours."""
    if not names:
        return
    hidden = {name: getattr(owner, name) for name in names if hasattr(owner, name)}
    for name in hidden:
        vars(owner).pop(name, None)
    base: Any = type(owner)
    # torch.ops finds its other names in its class, and torch.npu in a function of the module.
    others = vars(owner).pop("__getattr__", None) or functools.partial(base.__getattr__, owner)

    def __getattr__(self: ModuleType, name: str) -> Any:
        if name not in hidden:
            return others(name)
        if _package(caller := sys._getframe(1)) not in (*_OURS, "torch"):
            _refuse_name(message.format(name), caller)
        return hidden[name]

    # An operator takes its own `__module__` from this class, and is pickled under that path.
    members = {"__getattr__": __getattr__, "__module__": base.__module__}
    owner.__class__ = type(base.__name__, (base,), members)


def install(npu: ModuleType, operators: Operators) -> None:
    """Hides what the release lacks in `torch.npu` and in `torch.ops`."""
    lacks = releases.differences(hardware.target().release.version).lacks
    functions = {name.rpartition(".")[2] for name in lacks if name.startswith("torch.npu.")}
    _hide(npu, functions, "module 'torch_npu.npu' has no attribute {!r}")
    for space in ("npu", "atb"):
        message = f"'_OpNamespace' '{space}' object has no attribute {{!r}}"
        _hide(getattr(torch.ops, space), operators.lacking, message)
