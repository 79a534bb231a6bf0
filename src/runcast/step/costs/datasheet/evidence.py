"""What a prediction from a datasheet rests on, and how far off it may be."""

from collections.abc import Sequence

from runcast.hardware.catalogue import shipped_devices
from runcast.hardware.device import Device
from runcast.step.costs.datasheet.parameters import Parameters, shipped_parameters

WHOLE_MODELS, TRAINING_RUNS = "whole models", "training runs"
NEW_GPU = ", new GPU"
# From the surest to the least sure.
TRAINING_SITUATIONS = ("one-node training", "multi-node training", "host-bound training")
ONE_NODE_TRAINING, MULTI_NODE_TRAINING, HOST_BOUND_TRAINING = TRAINING_SITUATIONS
UNFAMILIAR = "unfamiliar "
SCALED = "scaled"  # from a time that was measured on another device


def basis(device: Device, parameters: Parameters) -> str:
    measured = parameters.evidence
    if topics := measured.get(device.name):
        timed = WHOLE_MODELS if WHOLE_MODELS in topics else "single operators"
        if TRAINING_RUNS in topics:
            timed += f" and {TRAINING_RUNS}"
        return f"Fitted on published timings of {timed} on this GPU."
    if any(other.architecture == device.architecture and other.name in measured for other in shipped_devices()):
        return f"Datasheet only, with efficiencies measured on other {device.architecture} GPUs."
    return "Datasheet only; no GPU of this architecture was measured."


def unbacked(device: Device, topics: Sequence[str], parameters: Parameters) -> tuple[str, ...]:
    """Notes on the kinds of kernel that no measurement backs, and on figures that the datasheet lacked."""
    measured = {topic for found in parameters.evidence.values() for topic in found}
    notes = []
    if missing := [topic for topic in topics if topic not in measured]:
        notes.append(f"No measurement on any GPU backs the cost of: {', '.join(missing)}.")
    vendors = {other.name: other.vendor for other in (*shipped_devices(), device)}
    of_vendor = {
        topic for name, found in parameters.evidence.items() if vendors.get(name) == device.vendor for topic in found
    }
    if of_vendor and (borrowed := [topic for topic in topics if topic in measured - of_vendor]):
        notes.append(f"Measured only on another vendor's GPUs, whose efficiencies they take: {', '.join(borrowed)}.")
    if device.assumptions:
        notes.append(f"The datasheet of {device.name} is incomplete. Assumed: {', '.join(device.assumptions)}.")
    return tuple(notes)


def interval_key(device: Device, situation: str, parameters: Parameters) -> str:
    """The class of predictions whose errors set this one's interval."""
    topics = parameters.evidence.get(device.name, ())
    known = situation == SCALED or (TRAINING_RUNS if situation.endswith(" training") else WHOLE_MODELS) in topics
    return situation if known else situation + NEW_GPU


def interval(device: Device, situation: str, parameters: Parameters) -> tuple[float, float]:
    """A situation that nothing has measured gets the widest."""
    intervals = {**shipped_parameters().intervals, **parameters.intervals}
    widest = min(low for low, _ in intervals.values()), max(high for _, high in intervals.values())
    low, high = intervals.get(interval_key(device, situation, parameters), widest)
    # Only NVIDIA GPUs with full datasheets were left out in turn. Others get half as much again, on a log scale.
    topics = parameters.evidence.get(device.name, ())
    is_guessed = bool(device.assumptions) and not topics
    # Tuned kernels alone do not say how well another vendor's software runs a whole model.
    is_untried = device.vendor != "nvidia" and WHOLE_MODELS not in topics and TRAINING_RUNS not in topics
    return (low**1.5, high**1.5) if is_guessed or is_untried else (low, high)
