"""Models the time of a step, by replaying the emulator's log of it on a card's rates. docs/work.md states the model.

A line of the log is one of these:

    kernel STREAM NAME KIND FLOPS BYTES LAUNCHES
    collective STREAM NAME BYTES COMMUNICATOR SIZE RANK PEER
    record STREAM EVENT             an event marks all the work that a stream has so far
    wait STREAM EVENT               a stream waits for that work
    synchronize STREAM|EVENT|device the host waits for it
    group COMMUNICATOR RANKS...
    host SECONDS
"""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from recipes.estimate.step_time import OF_ATTENTION, OF_LINKS, bytes_per_second, flops_per_second, host_bytes_per_second
from recipes.spec.devices import GB, Device

KERNEL_SECONDS, COLLECTIVE_SECONDS = 2e-6, 10e-6  # the least that one takes
MAIN = "0"  # the stream that computes
PRODUCTS, ATTENTION, OTHER, TRANSFERS = "products", "attention", "other kernels", "copies to and from the host"


def _totals() -> dict[str, float]:
    return defaultdict(float)


@dataclass
class Work:
    """What a step asks of one device."""

    flops: float = 0
    bytes_moved: float = 0  # read from the device's memory, and written to it
    launches: float = 0
    seconds: dict[str, float] = field(
        default_factory=_totals
    )  # of each kind of kernel, and of each wait that none hides
    sent: dict[str, float] = field(default_factory=_totals)  # bytes, by the kind of collective
    by_kernel: dict[str, float] = field(default_factory=_totals)  # seconds
    host_seconds: float = 0  # that this machine took to queue it

    @property
    def modelled_seconds(self) -> float:
        return sum(self.seconds.values())

    def beyond(self, less: "Work", times: float) -> "Work":
        """This work, and so many times more of what it has over `less`."""

        def grown(own: Any, other: Any) -> Any:
            if isinstance(own, dict):
                return {key: grown(value, other.get(key, 0)) for key, value in own.items()}
            return max(own + times * (own - other), 0)

        return Work(**grown(vars(self), vars(less)))


class _Moment(NamedTuple):
    seconds: float = 0
    cause: str = OTHER  # what ends then


def replay(log: Path, device: Device, per_node: int = 8) -> Work:
    lines = [line.split() for line in log.read_text().splitlines()]
    groups = {words[1]: [*map(int, words[2:])] for words in lines if words[0] == "group"}
    timeline = _Timeline(device, per_node * (device.rack_nodes or 1), groups)
    for verb, *words in (line for line in lines if line[0] != "group"):
        getattr(timeline, verb)(*words)
    timeline.synchronize("device")
    return timeline.work


class _Timeline:
    """The moment at which each stream, event and link is done. The host is taken to be always ahead."""

    def __init__(self, device: Device, linked: int, groups: dict[str, list[int]]) -> None:
        self.device, self.linked, self.groups, self.work = device, linked, groups, Work()
        self.done: dict[str, _Moment] = defaultdict(_Moment)
        self.earliest = _Moment()  # at which the host last woke up

    def kernel(self, stream: str, name: str, kind: str, flops: str, moved: str, launches: str) -> None:
        self.work.flops += int(flops)
        self.work.bytes_moved += int(moved)
        self.work.launches += int(launches)
        if kind == "transfer":
            self._run(stream, int(moved) / host_bytes_per_second(self.device), TRANSFERS)
            return
        in_memory = int(moved) / bytes_per_second(self.device)
        seconds = max(int(flops) / flops_per_second(self.device, kind), in_memory, int(launches) * KERNEL_SECONDS)
        cause = ATTENTION if kind in OF_ATTENTION else OTHER if kind == "other" else PRODUCTS
        self.work.by_kernel[name] += seconds
        for each in {stream, MAIN}:  # a kernel on another stream takes its time from those of the main one
            self._run(each, seconds, cause)

    def collective(self, stream: str, name: str, size: str, communicator: str, count: str, rank: str, to: str) -> None:
        ranks = int(count)
        if ranks == 1 or name == "Recv" or (name == "Send" and rank == to):
            return
        # torch makes the communicators of a pipeline's pairs apart from any group. They are taken to span nodes.
        members = self.groups.get(communicator) or range(0, ranks * self.linked, self.linked)
        members = [members[int(rank)], members[int(to)]] if name == "Send" else members
        near = sum(each // self.linked == members[0] // self.linked for each in members)
        shares = {"AllReduce": 2 * (ranks - 1) / ranks, "AllGather": ranks - 1, "ReduceScatter": ranks - 1}
        sent = int(size) * (shares | {"AlltoAll": ranks - 1}).get(name, 1)
        # A ring leaves a node through the network cards of all its ranks there. An all-to-all has no ring.
        cards = (ranks - 1) / max(ranks - near, 1) if name == "AlltoAll" else near
        link, speed = "link", self.device.link_gb_s
        if near < len(members):
            link, speed = "network", min(speed, cards * self.device.network_gb_s)
        self.work.sent[name] += sent
        self.wait(stream, link)
        self._run(stream, sent / (OF_LINKS * speed * GB) + (0 if name == "Send" else COLLECTIVE_SECONDS), name)
        self.record(stream, link)

    def record(self, stream: str, event: str) -> None:
        self.done[event] = self.done[stream]

    def wait(self, stream: str, event: str) -> None:
        self._advance(stream, self.done[event])

    def synchronize(self, awaited: str) -> None:
        moments = list(self.done.values()) if awaited == "device" else [self.done[awaited]]
        self.earliest = max([self.earliest, *moments])
        self._advance(MAIN, self.earliest)

    def host(self, seconds: str) -> None:
        self.work.host_seconds = float(seconds)

    def _run(self, stream: str, seconds: float, cause: str) -> None:
        self._advance(stream, self.earliest)
        self._advance(stream, _Moment(self.done[stream].seconds + seconds, cause))

    def _advance(self, stream: str, until: _Moment) -> None:
        if (passed := until.seconds - self.done[stream].seconds) > 0:
            self.done[stream] = until
            if stream == MAIN:
                self.work.seconds[until.cause] += passed
