"""From measured blocks to a model and its error on blocks that it has not seen."""

import hashlib
import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import kendalltau

from runcast.base.errors import RuncastError
from runcast.blocks.block import Block, Tally
from runcast.blocks.model.block_features import features_of
from runcast.blocks.model.descent import BATCH_BLOCKS, descend, initial_weights
from runcast.blocks.model.examples import Examples, with_code
from runcast.blocks.model.listing import Floats, Ints, Listing, ListingBuilder
from runcast.blocks.model.model_file import Model
from runcast.blocks.model.network import Network

_FINE_TUNING_RATE = 0.5
# Blocks are timed with an empty x87 stack. Intel's cores take some 300 cycles over each fault that this causes.
_X87_FAULT_CYCLES = 250


def by_hash(share: float) -> Callable[[bytes], bool]:
    """Holds out a block wherever it turns up, whatever the file or CPU."""
    return lambda code: int.from_bytes(hashlib.sha256(code.hex().encode()).digest()[:4]) >= (1 - share) * 2**32


def among(blocks: Iterable[Block]) -> Callable[[bytes], bool]:
    return {block.code for block in with_code(blocks, Tally(lenient=True))}.__contains__


def score(predicted: NDArray[Any], measured: NDArray[Any]) -> dict[str, float | None]:
    """Mean absolute percentage error and Kendall's tau-b, where there are enough blocks for them."""
    ordered = len(set(predicted)) > 1 and len(set(measured)) > 1
    return {
        "mean_error_percent": float(100 * np.mean(np.abs(predicted / measured - 1))) if len(measured) else None,
        "kendall_tau": float(kendalltau(predicted, measured).statistic) if ordered else None,
    }


def _default_epochs(blocks: int, architecture: str) -> int:
    """Small sets get more passes, since each makes few steps. So does the small network, whose passes are quick."""
    return min(max(16 if architecture == "graph" else 6, math.ceil(400 * BATCH_BLOCKS / blocks)), 40)


def _uses_x87(listing: Listing) -> NDArray[np.bool_]:
    """Says of each block whether it uses the x87, whose every mnemonic starts with F."""
    return listing.total(np.array([form.opcode.startswith("F") for form in listing.forms])[listing.form]) > 0


def _vocabulary(listing: Listing, forms: Ints, known: tuple[str, ...]) -> tuple[str, ...]:
    counts: Counter[str] = Counter()
    for form, count in zip(listing.forms, np.bincount(forms).tolist(), strict=False):
        for token in form.tokens:
            counts[token] += count
    return known + tuple(sorted({token for token, count in counts.items() if count > 1} - set(known)))


def _inherited(base: Model, network: Network) -> dict[str, Floats]:
    """New tokens start as the unknown one, and a new CPU as the base's first."""
    weights = {name: values for name, values in base.weights.items() if not name.startswith("head")}
    new_tokens = len(network.vocabulary) - len(base.network.vocabulary)
    weights["tokens"] = np.concatenate([weights["tokens"], weights["tokens"][:1].repeat(new_tokens, axis=0)])
    for number, cpu in enumerate(network.cpus):
        old = f"head{base.network.cpus.index(cpu) if cpu in base.network.cpus else 0}."
        weights |= {name.replace(old, f"head{number}."): values for name, values in base.weights.items() if old in name}
    return weights


def train(
    examples: Examples,
    *,
    held_out: Callable[[bytes], bool],
    architecture: str = "graph",
    base: Model | None = None,
    epochs: int | None = None,
    seed: int = 0,
) -> Model:
    """Trains a model with a head for each CPU of the examples.

    With `base`, it fine-tunes that one, in its architecture.
    """
    cpus = tuple(sorted({cpu for samples in examples.values() for cpu in samples}))
    codes = sorted(examples)
    builder = ListingBuilder()
    for code in codes:
        builder.add(code)
    listing = builder.take()
    features = features_of(listing)
    medians = [[statistics.median(examples[code].get(cpu, [math.nan])) for cpu in cpus] for code in codes]
    cycles = np.array(medians, dtype=np.float32)
    testing = np.array([held_out(code) for code in codes])
    faulted = (_uses_x87(listing) & ~testing)[:, None] & (cycles > _X87_FAULT_CYCLES)
    cycles[faulted] = math.nan
    known = ~np.isnan(cycles)
    learning = known.any(axis=1) & ~testing
    for cpu, count in zip(cpus, known[~testing].sum(axis=0), strict=True):
        if not count:
            raise RuncastError(
                f'every block measured on "{cpu}" is held out or unusable. Give more blocks, or --held-out 0%.'
            )

    fitted = features.take(np.flatnonzero(learning))
    vocabulary = _vocabulary(listing, fitted.form, base.network.vocabulary if base else ())
    network = Network(base.network.architecture if base else architecture, vocabulary, cpus)
    tokens, random = network.tokens(listing.forms), np.random.default_rng(seed)
    epochs = epochs or _default_epochs(len(fitted.counts), network.architecture)
    start = _inherited(base, network) if base else initial_weights(network, random)
    rate_scale = _FINE_TUNING_RATE if base else 1
    weights = descend(
        network, start, tokens, fitted, cycles[learning], epochs=epochs, rate_scale=rate_scale, random=random
    )

    opcodes = {
        cpu: sorted(
            {listing.forms[form].opcode for form in np.unique(listing.form[(measured & ~testing)[listing.block]])}
        )
        for cpu, measured in zip(cpus, known.T, strict=True)
    }
    model = Model(network, weights, opcodes, {})
    predicted = np.empty_like(cycles)
    if testing.any():
        predicted[testing] = model.predict(tokens, features.take(np.flatnonzero(testing)), cpus)
    results = [
        {
            "cpu": cpu,
            "training_blocks": int((measured & ~testing).sum()),
            "held_out_blocks": int((measured & testing).sum()),
            **score(guesses[measured & testing], truths[measured & testing]),
        }
        for cpu, measured, guesses, truths in zip(cpus, known.T, predicted.T, cycles.T, strict=True)
    ]
    report = {"architecture": network.architecture, "fine_tuned": bool(base), "epochs": epochs, "seed": seed}
    return replace(model, report=report | {"x87_faults": int(faulted.sum()), "cpus": results})
