"""Many devices of one kind, and the links that join them."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from runcast.base.errors import RuncastError
from runcast.base.options import Typed, Whole, declared, option
from runcast.base.units import parse_bytes
from runcast.hardware.device import LINKS, Device

_FABRICS = {"nvlink": "switched", "infinity-fabric": "switched", "infiniband": "network", "ethernet": "network"}
_Link = Annotated[str, Typed("LINK")]


@declared
class Wiring:
    interconnect: _Link | None = option(
        None,
        "The link between the devices: a name such as nvlink, pcie4 or infiniband, or a rate such as 50GB/s. With "
        "--gpus-per-node or --network, it is the link inside a node. nvl72 and nvl36 are NVLink domains. Default: "
        "the device's own.",
    )
    gpus_per_node: Whole | None = option(
        None, "How many GPUs one machine (a node) holds. Default: what is usual for the device, mostly 8."
    )
    network: _Link | None = option(
        None,
        "The link between nodes: infiniband, ethernet, or the rate of a whole node, such as 400GB/s. Default: what "
        "is usual for the device.",
    )

    def __post_init__(self) -> None:
        for name in ("interconnect", "network"):
            if (text := getattr(self, name)) and not (name == "interconnect" and _domain_devices(text)):
                _read_link(name, text)


class Tier(NamedTuple):
    """A link that joins each run of `devices` neighbouring ranks."""

    devices: float
    fabric: str  # switched, mesh, pcie or network
    bytes_per_second: float  # of one device, each way


@dataclass(frozen=True, slots=True)
class Cluster:
    device: Device
    node_devices: int
    tiers: tuple[Tier, ...]  # from the nearest ranks outwards; the last joins them all

    @property
    def slot_bytes_per_second(self) -> float:
        """Between a device and its host."""
        return _slot_rate(self.device)

    def tier_of(self, devices: int, stride: int = 1) -> Tier:
        """The outermost that a group crosses, whose ranks lie `stride` apart."""
        return next(tier for tier in self.tiers if devices * stride <= tier.devices)


def cluster_of(device: Device, wiring: Wiring | None = None) -> Cluster:
    wiring = wiring or Wiring()
    if domain := _domain_devices(wiring.interconnect or ""):
        return _with_nvlink_domain(device, domain, wiring)
    per_node = wiring.gpus_per_node or device.node_devices
    flat = wiring.interconnect and not (wiring.gpus_per_node or wiring.network)
    fabric, rate, reach = _near_link(device, wiring.interconnect)
    slot = Tier(math.inf if flat else per_node, "pcie", _slot_rate(device))
    if not reach or (flat and reach > per_node):
        tiers = [Tier(slot.devices, fabric, rate)]
    else:  # a mesh keeps its shape in a smaller node, and a rack's switches reach past one
        tiers = [Tier(math.inf if flat and fabric == "mesh" else reach, fabric, rate)]
        if reach < per_node:
            tiers.append(slot)
        elif per_node < reach and (reach <= device.node_devices or per_node > device.node_devices):
            tiers = [Tier(per_node, fabric, rate)]
    if not flat:
        tiers.append(Tier(math.inf, "network", _network_rate(device, wiring.network, per_node)))
    is_rack = fabric == "switched" and device.node_devices < per_node <= reach  # its trays keep their own hosts
    return Cluster(device, device.node_devices if is_rack else per_node, tuple(tiers))


def _domain_devices(link: str) -> int | None:
    """The size of an NVLink domain that is named as NVIDIA names its racks."""
    match = re.fullmatch(r"nvl[- ]?([1-9]\d{0,3})", link.strip().lower())
    return int(match[1]) if match else None


def _with_nvlink_domain(device: Device, domain: int, wiring: Wiring) -> Cluster:
    if device.link != "nvlink":
        raise RuncastError(f"{device.name} has no NVLink switches. Its own link is {device.link}.")
    if domain > (most := device.link_devices or device.node_devices):
        raise RuncastError(f"NVLink joins at most {most} of {device.name}, not {domain}. gb200 and gb300 reach 72.")
    per_node = min(wiring.gpus_per_node or device.node_devices, domain)
    network = Tier(math.inf, "network", _network_rate(device, wiring.network, per_node))
    return Cluster(device, per_node, (Tier(domain, "switched", device.link_bytes_per_second), network))


def _read_link(option: str, text: str) -> str | float:
    """A link's name, or bytes per second."""
    link = text.strip().lower()
    if link in LINKS:
        return link
    if text.strip().endswith(("Gb/s", "Mb/s", "Tb/s")) or link.endswith("bps"):
        raise RuncastError(f'"{text}" may be in bits. Give bytes per second each way, such as 50GB/s.')
    if not link.endswith("/s") or (rate := parse_bytes(link.removesuffix("/s"))) <= 0:
        raise RuncastError(f'unknown {option} "{text}". Choose from {", ".join(LINKS)}, or give a rate such as 50GB/s.')
    return rate


def _slot_rate(device: Device) -> float:
    return device.link_bytes_per_second if device.link.startswith("pcie") else device.host_bytes_per_second or 32e9


def _near_link(device: Device, interconnect: str | None) -> tuple[str, float, int]:
    """The fabric, its rate, and how many devices it can join (0: any number)."""
    link, own = _read_link("interconnect", interconnect or device.link), _FABRICS.get(device.link, "pcie")
    if not isinstance(link, str):  # only the rate changes, so a faster one is never slower
        return own, link, 0
    if link == device.link:
        meshed = link == "infinity-fabric" and device.link_devices > 1
        return "mesh" if meshed else own, device.link_bytes_per_second, device.link_devices
    if link == "nvlink" and device.bridge_bytes_per_second:
        return "switched", device.bridge_bytes_per_second, 2
    if (fabric := _FABRICS.get(link, "pcie")) == "switched":
        raise RuncastError(
            f"{device.name} has no {link}. Its own link is {device.link}; a rate such as 50GB/s also works."
        )
    return fabric, min(LINKS[link], _slot_rate(device)) if fabric == "pcie" else LINKS[link], 0


def _network_rate(device: Device, network: str | None, per_node: int) -> float:
    """InfiniBand is an adapter for each device, and Ethernet one for the node."""
    if network is None:
        return device.network_bytes_per_second or LINKS["ethernet"] / per_node
    if not isinstance(link := _read_link("network", network), str):
        return link / per_node
    if _FABRICS.get(link) != "network":
        raise RuncastError(
            f"{link} does not join nodes. Choose infiniband or ethernet, or give a rate such as 400GB/s."
        )
    return LINKS[link] / (per_node if link == "ethernet" else 1)
