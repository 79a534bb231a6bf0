"""`runcast blocks train`, `learn` and `predict`: making and using a throughput model."""

from enum import StrEnum
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from runcast.base.errors import RuncastError
from runcast.base.units import parse_count, parse_seconds, parse_share
from runcast.cli.block_options import (
    FORMATS,
    PATIENCE,
    FromPer100,
    Runs,
    SkipInvalid,
    Symbols,
)
from runcast.cli.block_streams import begin, finish, note_doubts, note_tally, read, write
from runcast.cli.output_flags import Json, Overwrite, Verbose
from runcast.views.reports.blocks import trained_report, written_report
from runcast.views.terminal.block_listing import print_predictions
from runcast.views.terminal.console import note, show_json
from runcast.views.terminal.render import print_report

if TYPE_CHECKING:
    from runcast.blocks.block import Tally

_LISTED_BLOCKS = 10


class Architecture(StrEnum):
    graph = "graph"
    sequence = "sequence"


def _finish_training(document: dict[str, Any], tally: "Tally", as_json: bool, verbose: bool) -> None:
    finish(document, tally, trained_report, as_json, verbose)
    if faults := document["x87_faults"]:
        note(f"Not learned: {faults:,} timings of x87 blocks are so long that their register stack must have faulted.")


def train(
    inputs: Annotated[list[Path], typer.Argument(metavar="INPUT...", help="Timed blocks: .tfrecord, .pbtxt or .csv.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model's file, in safetensors format.")],
    architecture: Annotated[
        Architecture | None, typer.Option(help="graph (the default) is like GRANITE, sequence like Ithemal.")
    ] = None,
    cpu: Annotated[str | None, typer.Option(metavar="NAME", help="Train only for this CPU.")] = None,
    fine_tune: Annotated[bool, typer.Option("--fine-tune", help="Start from the shipped model, or --model.")] = False,
    model: Annotated[Path | None, typer.Option(metavar="FILE", help="Fine-tune this model.")] = None,
    epochs: Annotated[
        int | None,
        typer.Option(
            min=1, help="Passes over the blocks. Default: 16, or 6 for a sequence model, and more for a small set."
        ),
    ] = None,
    held_out: Annotated[
        str,
        typer.Option(
            metavar="SHARE", help="The share of blocks that is left out of training, to measure the error on."
        ),
    ] = "10%",
    test: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Hold out this file's blocks instead.")
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, help="The seed for the first weights and for the order of the blocks.")
    ] = 0,
    from_per_100: FromPer100 = None,
    skip_invalid: SkipInvalid = False,
    overwrite: Overwrite = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Train a throughput model, with a head for each CPU.

    Reports the error and Kendall's tau on held-out blocks.

    \b
    Examples:
      runcast blocks train libm.tfrecord -o host.safetensors --fine-tune
      runcast blocks train hsw.csv skl.csv -o m.safetensors --epochs 10
    """
    tally = begin(skip_invalid)
    from runcast.blocks.block import UNNAMED_CPU
    from runcast.blocks.formats.block_writer import check_apart
    from runcast.blocks.model.examples import collect
    from runcast.blocks.model.model_file import SHIPPED, load_model, save_model

    if (share := parse_share(held_out)) >= 1:
        raise RuncastError("--held-out must be under 100%, to leave blocks to train on.")
    files = [*inputs, *(test or ())]
    check_apart(output, files, overwrite=overwrite)
    base = load_model(model or SHIPPED) if fine_tune or model else None
    if base and architecture not in (None, kind := base.network.architecture.split()[-1]):
        raise RuncastError(f"the model to fine-tune is a {kind} model. Leave out --architecture.")
    examples = collect(read(files, tally, per_100=from_per_100), tally, cpu=cpu)
    if len(inputs) > 1 and any(UNNAMED_CPU in samples for samples in examples.values()):
        note("CSV files that name no CPU are taken to be of one. `runcast blocks convert --cpu` tells them apart.")

    from runcast.blocks.model import training

    chosen = training.among(read(test, begin(skip_invalid=True))) if test else training.by_hash(share)
    kind = str(architecture or Architecture.graph)
    trained = training.train(examples, held_out=chosen, architecture=kind, base=base, epochs=epochs, seed=seed)
    save_model(trained, output)
    _finish_training(trained.report | {"output": str(output)}, tally, as_json, verbose)


def learn(
    output: Annotated[Path, typer.Option("--output", "-o", help="The model's file, in safetensors format.")],
    inputs: Annotated[
        list[Path] | None, typer.Argument(metavar="[INPUT...]", help="Code like yours. Default: libc and libm.")
    ] = None,
    limit: Annotated[str, typer.Option(metavar="COUNT", help="Measure a sample of at most so many blocks.")] = "100k",
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the blocks.")] = 48,
    runs: Runs = 3,
    overwrite: Overwrite = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Extract, measure and fine-tune in one step, for a model of this machine.

    The timings are kept beside the model. The error is reported on functions that were left out.

    \b
    Example:
      runcast blocks learn -o host.safetensors
    """
    tally = begin()
    from runcast.blocks import learning, measuring
    from runcast.blocks.formats.block_writer import Destination, check_apart
    from runcast.blocks.model.examples import collect
    from runcast.blocks.model.model_file import SHIPPED, load_model, save_model

    sources, timings = inputs or learning.system_libraries(), Destination(output.with_suffix(".tfrecord"))
    if output == timings.path:
        raise RuncastError(f"the timings go to {timings.path}. End the model's name in .safetensors.")
    check_apart(output, sources, overwrite=overwrite)
    timings.check(sources, overwrite=overwrite, beside=[measuring.failures_path(timings.path)])
    blocks = learning.sample(list(read(sources, tally)), parse_count(limit))
    measured = measuring.measure(blocks, timings, patience_seconds=parse_seconds(PATIENCE), runs=runs, cpu="host")
    note_doubts(measured)
    if not measured["measured"]:
        raise RuncastError(f"no block could be measured. {measured['failures_file']} gives the reason for each.")
    tally.counts.update(measured["failures"])

    from runcast.blocks.model import training

    examples, kept_back = collect(read([timings.path], tally), tally), filter(learning.is_held_out, blocks)
    trained = training.train(examples, held_out=training.among(kept_back), base=load_model(SHIPPED), epochs=epochs)
    save_model(trained, output)
    _finish_training(trained.report | {"output": str(output), "timings": str(timings.path)}, tally, as_json, verbose)


def predict(
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT...", help=f"A block in hex, an ELF binary, or {FORMATS}.")
    ],
    cpu: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The CPU to predict for: hsw (Haswell), skl (Skylake), ivb (Ivy Bridge), or one that --model knows.",
        ),
    ] = None,
    model: Annotated[Path | None, typer.Option(metavar="FILE", help="A model from `runcast blocks train`.")] = None,
    symbols: Symbols = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help=f"Write the predictions to {FORMATS}.")] = None,
    listing: Annotated[
        bool | None, typer.Option(help="Show the instructions. Default: for --symbol, and for up to 10 blocks.")
    ] = None,
    skip_invalid: SkipInvalid = False,
    overwrite: Overwrite = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Predict the cycles that each block takes per iteration.

    \b
    Examples:
      runcast blocks predict 480fafc04801d8 --cpu skl
      runcast blocks predict blocks.csv --cpu hsw -o predicted.csv
      runcast blocks predict libm.so.6 -s hypot --model host.safetensors
    """
    tally = begin(skip_invalid)
    from runcast.blocks.formats.block_writer import Destination
    from runcast.blocks.formats.reading import read_hex_or_files
    from runcast.blocks.model import inference
    from runcast.blocks.model.model_file import SHIPPED, load_model

    if output:
        Destination(output).check([Path(name) for name in inputs], overwrite=overwrite)
    loaded = load_model(model or SHIPPED)
    name = loaded.find_cpu(cpu)
    stream = inference.predict(read_hex_or_files(inputs, tally, symbols=symbols or ()), loaded, name, tally)
    if not (first := list(islice(stream, _LISTED_BLOCKS + 1))):
        raise RuncastError(f"there are no blocks to predict{tally.summary()}.")
    listed = (verbose or bool(symbols) or len(first) <= _LISTED_BLOCKS) if listing is None else listing
    predictions = [*first, *stream] if as_json else chain(first, stream)
    if output:
        written = write((one.as_block() for one in predictions), Destination(output), tally)
    if as_json:
        show_json([one.to_dict(listing=listed) for one in predictions])
    elif output:
        print_report(written_report(written), verbose=verbose)
    else:
        print_predictions(one.to_dict(listing=listed) for one in predictions)
    note_tally(tally)
    if tally.extrapolated:
        note(f"Extrapolated: {tally.extrapolated:,} blocks hold instructions that no training block of {name} has.")
