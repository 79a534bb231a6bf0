"""`runcast record`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from runcast.base.errors import RuncastError
from runcast.base.options import options_of, typed
from runcast.base.units import parse_seconds
from runcast.cli.output_flags import Json, Overwrite, Verbose
from runcast.cli.result_options import TorchDevice
from runcast.cli.resuming import resumable
from runcast.trace.workload_options import Options
from runcast.views.terminal.console import note
from runcast.views.terminal.render import print_report

# Each operator has parameters of its own, so flags that are not declared below are passed on to it.
CONTEXT_SETTINGS = {"ignore_unknown_options": True}


def command(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="OPERATOR|SWEEP.toml [--PARAMETER VALUES]...",
            help="A built-in operator, file.py:function or a sweep file.",
            show_default=False,
        ),
    ] = None,
    *,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .parquet or .csv file.")],
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="MODEL", help="Time this model's distinct operators. Takes `profile`'s flags."),
    ] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Join the named recordings, and time nothing.")] = False,
    passes: Annotated[
        str | None,
        typer.Option("--pass", metavar="NAME", help="Which pass to time: forward or backward. Default: both."),
    ] = None,
    samples: Annotated[
        int | None, typer.Option(metavar="N", help="Draw this many configurations instead of the whole grid.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="The seed for drawing --samples. Default: 0.")] = None,
    device: TorchDevice = None,
    threads: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Threads for each worker. Default: 1, or with --model as many as `runcast calibrate` used.",
        ),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="How many processes time side by side. Default: enough for every core or GPU, or 1 with --model.",
        ),
    ] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    time: Annotated[
        str, typer.Option("--time", metavar="TIME", help="How long to time each configuration for.")
    ] = "100ms",
    timeout: Annotated[
        str, typer.Option(metavar="TIME", help="A configuration that takes longer than this is recorded as failed.")
    ] = "2min",
    overwrite: Overwrite = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Time operators over a sweep of shapes, for `runcast fit` or your own use.

    Operators: linear, bmm, conv2d, depthwise_conv2d, conv1d, lstm, gru, attention, layer_norm, rms_norm, batch_norm,
    group_norm, max_pool2d, avg_pool2d, softmax, embedding, elementwise.

    Each parameter is a flag, as is --dtype. It takes a list (1,8,64), a doubling range (16:1024) or a range with a
    step (16:64:8). An unknown flag lists the operator's parameters. After an interruption, the same command resumes.

    \b
    Examples:
      runcast record linear --batch 1,64 --in-features 256:4096 -o a.parquet
      runcast record conv2d --in-channels 16:512 --samples 50 -o b.csv
      runcast record --model gpt2 --mode train --batch 2 -o gpt2.parquet
      runcast record --merge a.parquet b.csv -o all.parquet
    """
    from runcast.jobs import record as recording
    from runcast.views.reports.calibration import recording_report

    subjects, entries = _split_words(words or [])
    entries |= {
        key: value for key, value in (("pass", passes), ("samples", samples), ("seed", seed)) if value is not None
    }
    seconds, timeout_seconds = parse_seconds(time), parse_seconds(timeout)
    recording.check_recording(output, overwrite=overwrite)
    if merge:
        if not subjects or entries or model:
            raise RuncastError("--merge takes recordings and nothing else: runcast record --merge A B -o ALL.parquet")
        result = recording.merge_recordings(subjects, output)
    elif len(subjects) + (model is not None) != 1:
        given = ", ".join([*subjects, *filter(None, [model])]) or "none"
        raise RuncastError(
            f"record takes one operator, sweep file or --model, but got {given}. "
            "Write lists without spaces, as in: runcast record linear --batch 1,8 -o data.parquet"
        )
    else:
        from runcast.measure.collecting import choose_where

        threads, workers = _threads_and_workers(threads, workers, of_model=model is not None)
        where = choose_where(device, threads, workers=workers, scheduler=scheduler, timeout_seconds=timeout_seconds)
        with resumable():
            if model is None:
                result = recording.record_sweeps(subjects[0], entries, output, where, seconds=seconds)
            else:
                result = recording.record_model(model, _model_options(entries), output, where, seconds=seconds)
    print_report(
        recording_report(result.measurements, output, result.resumed, result.notes), as_json=as_json, verbose=verbose
    )
    if not as_json:
        for each in result.notes:
            note(each)
    if not merge and all(each.failure for each in result.measurements):
        raise RuncastError(f"every configuration failed. The first: {result.measurements[0].detail}")


def _split_words(words: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Plain words, and the flags by their Python names. A flag with no value is true."""
    plain, flags, rest = [], {}, list(words)
    while rest:
        if not (word := rest.pop(0)).startswith("--"):
            plain.append(word)
            continue
        flag, equals, value = word[2:].partition("=")
        if (name := flag.replace("-", "_")) in flags:
            raise RuncastError(f"--{flag} is given twice. List its values together, as in 1,8,64.")
        flags[name] = value if equals else rest.pop(0) if rest and not rest[0].startswith("--") else True
    return plain, flags


def _threads_and_workers(threads: int | None, workers: int | None, *, of_model: bool) -> tuple[int | None, int | None]:
    """Fills in the defaults. None leaves the choice to the campaign."""
    if not of_model:
        return 1 if threads is None else threads, workers
    # Workers side by side would compete for memory, as the real model's operators do not.
    return _local_threads() if threads is None else threads, 1 if workers is None else workers


def _local_threads() -> int | None:
    from runcast.fit.calibration_fit import LOCAL, saved_device
    from runcast.step.costs.calibrated.stored import calibration_of

    local = saved_device(LOCAL)
    return calibration_of(local).threads if local and local.calibration else None


def _model_options(flags: dict[str, Any]) -> dict[str, Any]:
    options = dict(flags)
    for name, field in options_of(Options).items():
        text, kind = flags.get(name), typed(field)
        if kind and isinstance(text, str) and (name == "seq" or text.isdecimal()):
            options[name] = kind.parse(text)
    Options.from_dict(({"mode": "generate"} if "new_tokens" in options else {}) | options)
    return options
