"""A step that a script left to an engine, in the form to which lowering adds that engine's work.

The passes for accumulation and data parallelism take one micro-batch that ends in the optimizer's update.
"""

from dataclasses import replace

from runcast.trace.trace import Op, RecordedLayout, Segment, Storage, Trace


def as_one_replica(trace: Trace) -> Trace:
    """Each micro-batch becomes a step of its own, on one device. `job_options` then has the whole layout."""
    loop = trace.loop
    donor = next((each for each in trace.segments if _updates_of(each)), None)
    if not trace.job_options or loop is None or donor is None:
        return replace(trace, job_options={}) if trace.job_options else trace
    num_micro_batches = sum(each.steps for each in trace.segments if not each.aside)
    accumulate = loop.layout.accumulate if num_micro_batches > loop.steps else 1
    notes = trace.notes
    if accumulate < loop.layout.accumulate:
        notes += ("The micro-batches could not be told apart, so ZeRO's exchanges are counted once for each step.",)
    share = loop.steps / num_micro_batches
    micro_batch = replace(loop, steps=num_micro_batches, samples=loop.samples * share, tokens=loop.tokens * share)
    return replace(
        trace,
        segments=tuple(_ending_in_update(each, donor) for each in trace.segments),
        loop=replace(micro_batch, layout=RecordedLayout()),
        job_options={"dp": loop.devices, "accumulate": accumulate, **trace.job_options},
        notes=notes,
    )


def _updates_of(segment: Segment) -> list[Op]:
    return [op for op in segment.ops if op.call.name == "optimizer_step"]


def _ending_in_update(segment: Segment, donor: Segment) -> Segment:
    """What runs aside gets an update too, by which the passes find the optimizer's state."""
    storages = _with_own_gradients(segment)
    if _updates_of(segment):
        return replace(segment, storages=tuple(storages))
    weights = {each.name: index for index, each in enumerate(storages) if each.role == "weight" and each.name}
    if not weights:  # the setting up, which has the size that the rank really holds
        return replace(segment, storages=tuple(each._replace(role="buffer") for each in storages))

    any_weight = min(weights.values())

    def own(indices: tuple[int, ...]) -> tuple[int, ...]:
        """A model that the script has let go of since is no longer among them, and any weight will do."""
        return tuple(weights.get(donor.storages[index].name, any_weight) for index in indices)

    updates = [op._replace(reads=own(op.reads), writes=own(op.writes)) for op in _updates_of(donor)]
    start, end = len(segment.ops), len(segment.ops) + len(updates)
    storages = [each._replace(freed=end) if _lasts(each, start) else each for each in storages]
    made = {each.name for each in storages if each.role == "gradient"}
    missing = (each for each in _with_own_gradients(donor) if each.role == "gradient" and each.name not in made)
    if segment.aside:  # it has no gradients, and these only name the weights that are trained
        missing = (each._replace(size_bytes=1) for each in missing)
    storages += [each._replace(born=start - 1, freed=end) for each in missing]
    return replace(segment, ops=(*segment.ops, *updates), storages=tuple(storages))


def _lasts(storage: Storage, num_ops: int) -> bool:
    return storage.role == "gradient" or (storage.freed == num_ops and storage.role not in ("activation", "input"))


def _with_own_gradients(segment: Segment) -> list[Storage]:
    """Those of the micro-batch before take no room, and only a weight's last gradient is its own."""
    storages = list(segment.storages)
    latest = {each.name: index for index, each in enumerate(storages) if each.role == "gradient" and each.born >= 0}
    for index, each in enumerate(storages):
        if each.role == "gradient" and latest.get(each.name) != index:
            storages[index] = each._replace(role="activation", name="", size_bytes=0)
    return storages
