"""[collective-mismatch]. Before any data moves, the ranks tell each other what they are doing."""

import contextlib
import functools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from npusim.check import findings
from npusim.check.tags import declare_tag
from npusim.distributed import transport
from npusim.distributed.transport import ChannelKey, Transport
from npusim.engine import sites
from npusim.engine.state import visible_devices

TAG = declare_tag("collective-mismatch")


class Request(NamedTuple):
    """One rank's part in a collective or a transfer."""

    text: str
    """As a finding shows it."""
    terms: Mapping[str, Any]
    """What must be equal on all ranks."""
    sends: Sequence[int] = ()
    """The elements that go to each rank, unless `terms` settles that."""
    receives: Sequence[int] = ()
    hollow: bool = False
    """Whether one of the tensors is too large to hold values in a weightless run."""


class Statement(NamedTuple):
    request: Request
    rank: int
    """In the whole job."""
    device: int
    card: str
    place: sites.Place | None


@dataclass(frozen=True)
class RankAccess(findings.Access):
    def __str__(self) -> str:
        source = f"\n      {self.place.source}" if self.place and self.place.source else ""
        return f"{self.stream}: {self.op}, at {self.place or 'an unknown line'}{source}"


@functools.cache
def _card(device: int) -> str:
    # Launchers that share a machine stand for separate nodes, each with its own cards.
    node = os.environ.get("GROUP_RANK") or os.environ.get("NODE_RANK") or "0"
    return f"{transport.machine()[:80]}/{node[:20]}/{visible_devices()[device]}"


def state(request: Request, link: Transport, device: int, site: int) -> Statement:
    return Statement(request, link.members[link.rank], device, _card(device), sites.place_of(site))


def encode(statement: Statement) -> bytes:
    request, *identity, place = statement
    where = place and (place.file[-300:], place.line, place.backward)
    return json.dumps([(request.text[:400], *request[1:]), *identity, where]).encode()


def decode(header: bytes) -> Statement:
    request, rank, device, card, where = json.loads(header)
    return Statement(Request(*request), rank, device, card, where and sites.Place(*where))


def access(statement: Statement) -> RankAccess:
    text, rank = statement.request.text, f"rank {statement.rank}"
    return RankAccess(text, "call", statement.place, statement.device, rank)


def _disagreement(statements: Mapping[int, Statement]) -> str | None:
    requests = [statement.request for statement in statements.values()]
    for term, value in requests[0].terms.items():
        if any(request.terms.get(term) != value for request in requests):
            return f"The ranks disagree on the {term}"
    for source, sender in statements.items():
        for target, receiver in statements.items() if sender.request.sends else ():
            sent, expected = sender.request.sends[target], receiver.request.receives[source]
            if sent != expected:
                return (
                    f"The ranks disagree on the size: rank {sender.rank} sends {sent} elements "
                    f"to rank {receiver.rank}, which expects {expected}"
                )
    return None


def _shared_card(statements: Sequence[Statement]) -> findings.Finding | None:
    users: dict[str, Statement] = {}
    for second in statements:
        if (first := users.setdefault(second.card, second)) is not second:
            return findings.Finding(
                TAG,
                f"Ranks {first.rank} and {second.rank} use the same device, npu:{first.device}. "
                "HCCL needs a device for each rank.",
                (access(first), access(second)),
                "call torch.npu.set_device(local_rank) before creating tensors or communicating.",
            )
    return None


def fatal(finding: findings.Finding) -> Exception:
    """The call has no result to carry on with, so this is an error at every level of checking."""
    with contextlib.suppress(findings.FindingError, findings.FindingWarning):
        findings.report(finding)
    return findings.FindingError(finding.message)


def reach(
    link: Transport, key: ChannelKey, mine: Statement, small: bytes = b""
) -> dict[int, bytearray] | None:
    """Returns once the partners have made the matching call, and raises if they made another.

    The result has what each partner gave as `small`. It is None if no bytes are to move, because
    some rank's tensor is hollow.
    """
    header = encode(mine)
    headers, operands = link.exchange_headers(key, header, small)
    for peer, theirs in headers.items():
        if not theirs:
            raise RuntimeError(f"rank {link.members[peer]} left without making the matching call")
    shared, hollow = _judge((link.rank, header), *headers.items())
    if shared:
        findings.report(shared)
    return None if hollow else operands


@functools.lru_cache(256)
def _judge(*headers: tuple[int, bytes]) -> tuple[findings.Finding | None, bool]:
    """Raises if the ranks disagree. Gives a finding if two share a card, and whether any call is
    hollow."""
    statements = {rank: decode(header) for rank, header in sorted(headers)}
    if summary := _disagreement(statements):
        finding = findings.Finding(
            TAG,
            f"{summary}. The hardware would hang or corrupt the data.",
            tuple(map(access, statements.values())),
            "make the ranks issue the same calls, in the same order, with equal dtypes and sizes.",
        )
        raise fatal(finding)
    every = list(statements.values())
    return _shared_card(every), any(each.request.hollow for each in every)
