"""Who waits for whom when a block runs over and over. Every function works on all the blocks of a listing at once."""

from typing import NamedTuple

import numpy as np
from iced_x86 import Register
from numpy.typing import NDArray

from runcast.blocks import state
from runcast.blocks.model.listing import Floats, Ints, Listing

LOAD_CYCLES = 5
FORWARDING_CYCLES = 4.5
STALL_CYCLES = 11


class Edges(NamedTuple):
    """One row per input of the instructions, one column per instruction."""

    producer: Ints  # -1 if none
    carried: NDArray[np.bool_]  # the producer ran in the previous iteration


class Chain(NamedTuple):
    cycles: Floats  # per block: the longest loop-carried chain, per iteration
    share: Floats  # per instruction: how often that chain passes through it, per iteration
    step_cycles: Floats  # per instruction: its assumed cost on the chain
    growth: Floats  # per instruction: how much later it is ready in each iteration


def producers(listing: Listing, reads: Ints, writes: Ints, earlier_writes: Ints | None = None) -> Edges:
    """The last writer of each location that is read; location 0 is none.

    `earlier_writes` are the locations written in the previous iteration, if they differ.
    """
    count = len(listing.form)

    def sorted_keys(written: Ints) -> Ints:
        slot, row = np.nonzero(written)
        return np.sort(np.append(written[slot, row] * count + row, -1))

    def last_writer(keys: Ints, before: Ints) -> Ints:
        found = keys[np.searchsorted(keys, places + before) - 1] - places
        return np.where(found >= first, found, -1)

    # Many blocks store nothing. The rest are searched in the order of the keys, which keeps the search in the cache.
    slot, row = np.nonzero(reads * (listing.total(np.count_nonzero(writes, axis=0)) > 0)[listing.block])
    order = np.argsort(reads[slot, row] * count + row)
    slot, row = slot[order], row[order]
    places, first = reads[slot, row] * count, listing.starts[listing.block[row]]
    keys = sorted_keys(writes)
    now, end = last_writer(keys, row), first + listing.counts[listing.block[row]]
    earlier = last_writer(keys if earlier_writes is None else sorted_keys(earlier_writes), end)
    edges = Edges(np.full(reads.shape, -1), np.zeros(reads.shape, dtype=bool))
    edges.producer[slot, row] = np.where(now >= 0, now, earlier)
    edges.carried[slot, row] = (now < 0) & (earlier >= 0)
    return edges


def register_edges(listing: Listing) -> Edges:
    """Rows: the address's base and index, the data inputs, and the flags."""
    numbers = listing.numbers
    return producers(
        listing,
        np.vstack([numbers["base"], numbers["index_register"], numbers["reads"], numbers["reads_flag"]]),
        np.vstack([numbers["writes"], numbers["writes_carry"], numbers["writes_flags"]]),
    )


def addresses(listing: Listing, *, apart: bool) -> Ints:
    """The address that each instruction uses in the second and third iteration, by emulating the simple arithmetic.

    Registers start as in BHive, at one pointer, or else `apart`: each at other pages and another part of a page.
    """
    numbers = listing.numbers

    def column(name: str) -> Ints:  # 0 reads as zero and swallows writes; 1 to 16 are the general registers
        general = (numbers[name] >= Register.RAX) & (numbers[name] <= Register.R15)
        return np.where(general, numbers[name] - Register.RAX + 1, 0) + 17 * listing.block

    registers = np.full((len(listing.counts), 17), state.FILL)
    if apart:
        registers += np.arange(17) * (2**20 + 7 * 64)
    stack = Register.RSP - Register.RAX + 1
    registers[:, [0, stack, stack + 1]] = 0, state.RSP, state.RBP
    values = registers.ravel()
    base, index, source, target = map(column, ("base", "index_register", "source", "target"))
    offset = listing.displacement + np.minimum(numbers["stack_step"], 0)
    loaded = np.where(numbers["access_bytes"] >= 4, state.FILL, state.FILL % 256 ** numbers["access_bytes"].clip(0, 3))
    constant = numbers["constant"] * listing.immediate + numbers["step"] + numbers["adds_loaded"] * loaded
    left, right = (np.where(numbers["shift"] == way, listing.immediate % 64, 0) for way in (1, -1))
    # Code is unrolled, so an address relative to it moves on by the block's size.
    drift = np.where(numbers["base"] == Register.RIP, listing.total(listing.size).astype(np.int64)[listing.block], 0)

    used = np.zeros((3, len(listing.form)), dtype=np.int64)
    for iteration in range(3):
        for blocks, rows in listing.positions:
            address = values[base[rows]] + values[index[rows]] * numbers["scale"][rows] + offset[rows]
            used[iteration, rows] = address
            values[17 * blocks + stack] += numbers["stack_step"][rows]
            values[target[rows]] = (
                (numbers["keep"][rows] * values[target[rows]] << left[rows] >> right[rows])
                + numbers["take"][rows] * values[source[rows]]
                + numbers["adds_address"][rows] * address
                + constant[rows]
            )
            values[17 * blocks] = 0
    return used[1:] + np.outer([1, 2], drift)


def memory_edges(listing: Listing, used: Ints, modulus: int) -> tuple[Edges, NDArray[np.bool_]]:
    """The latest store that feeds each load, if addresses that are equal modulo `modulus` are the same memory.

    Also whether that store holds only part of what is loaded, in which case it cannot be forwarded.
    """
    numbers, rows = listing.numbers, np.arange(len(listing.form))
    width = numbers["access_bytes"]

    def sampled_bytes(address: Ints, accessing: Ints, samples: int) -> Ints:
        offsets = np.arange(samples)[:, None] * np.maximum(width // samples, 1)
        return np.where(offsets < width * accessing, ((address + offsets) & (modulus - 1)) + 1, 0)

    before, now = used
    stored, stored_before = (sampled_bytes(address, numbers["stores"], 8) for address in (now, before))
    feeding = producers(listing, sampled_bytes(now, numbers["loads"], 4), stored, stored_before)
    latest = np.where(feeding.producer < 0, -1, feeding.producer + len(rows) * ~feeding.carried).argmax(axis=0)
    store, carried = feeding.producer[latest, rows], feeding.carried[latest, rows]
    offset_in_store = (now - np.where(carried, before[store], now[store])) % modulus
    return Edges(store[None], carried[None]), (store >= 0) & (offset_in_store + width > width[store])


def critical_chain(listing: Listing, registers: Edges, memory: Edges, stalls: NDArray[np.bool_]) -> Chain:
    numbers, count = listing.numbers, len(listing.form)
    producer, carried = (np.vstack(pair) for pair in zip(registers, memory, strict=True))
    cost = np.tile(numbers["latency_tenths"].astype(np.float32) / 10, (len(producer), 1))
    cost[:2] += LOAD_CYCLES * numbers["loads"]
    cost[-1] += FORWARDING_CYCLES + STALL_CYCLES * stalls

    # One time per row is enough: a producer from the previous iteration has not been overwritten yet.
    iterations = 6
    ready = np.zeros((iterations + 1, count + 1), dtype=np.float32)
    ready[:, -1] = -np.inf
    steps = [(rows, producer.take(rows, axis=1), cost.take(rows, axis=1)) for _, rows in listing.positions]
    times = ready[0]
    for iteration in range(1, iterations + 1):
        for rows, sources, costs in steps:
            times[rows] = (times.take(sources) + costs).max(axis=0, initial=0)
        ready[iteration] = times
    growth = (ready[-1, :-1] - ready[-3, :-1]) / 2
    cycles = np.maximum.reduceat(growth, listing.starts)

    # Each instruction waits longest for one input. Following those links far enough ends on a cycle.
    slot = (np.where(carried, ready[-2][producer], ready[-1][producer]) + cost).argmax(axis=0)
    link = np.append(producer[slot, np.arange(count)], -1)
    for _ in range(int(listing.counts.max()).bit_length()):
        link = link[link]
    on_cycle = np.zeros(count + 1, dtype=bool)
    on_cycle[link] = True
    critical = on_cycle[:-1] & (growth > 0.99 * cycles[listing.block])
    step_cycles = cost[slot, np.arange(count)]
    share = critical * (cycles / np.maximum(listing.total(step_cycles * critical), 1e-3))[listing.block]
    return Chain(cycles, share.astype(np.float32), step_cycles, growth)
