"""What a load asks of a model: the short run that tells how it is served, and the requests that it takes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from runcast.base.errors import NoGenerate, RuncastError
from runcast.jobs.serving.image_encoder import tower_modules
from runcast.jobs.serving.request_files import LENGTHS
from runcast.jobs.serving.traced_steps import encoded_positions, has_encoder, takes_text
from runcast.jobs.serving.traffic import USUAL_PROMPT_TOKENS, Load, Traffic
from runcast.runtimes.served_model import check_servable
from runcast.sources.choosing import source_of
from runcast.sources.inputs import ModelInputs
from runcast.trace.source import Source
from runcast.trace.trace import Trace
from runcast.trace.workload_options import SHORT_GENERATION, Options

_ONE_PASS = {"mode": "forward", "batch": 2}
_FOR_PREFIXES = ("prefix_tokens", "turns")


def served_workload(
    model: Any, inputs: ModelInputs, asked: Mapping[str, Any], load: Load
) -> tuple[Source, Options, Traffic]:
    settings = dict(inputs.kwargs or {})
    if images := settings.pop("images", None):  # as `predict` takes them
        load = replace(load, images=images)
    inputs = inputs._replace(kwargs=settings or None)
    source = source_of(model, inputs)
    workload = _short_workload(source, asked)
    if workload.autocast:
        raise RuncastError(
            f"a server keeps its weights in the type that it computes in, so it takes no {workload.dtype}. "
            f'Make dtype "{workload.compute_dtype}".'
        )
    trace = source.trace(workload)
    if trace.options.mode != "generate" or has_encoder(trace):
        return source, workload, _traffic_of_traced_steps(source, trace, load)
    check_servable(trace)
    if source.is_fixed:
        return source, workload, _traffic_of_profile(trace, load)
    if load.images is None and asked.get("image_size"):
        load = replace(load, images=1)
    pictured = source_of(model, inputs._replace(kwargs={**settings, "images": 1}))
    return source, workload, _traffic_with_images(pictured, asked, load)


def _short_workload(source: Source, asked: Mapping[str, Any]) -> Options:
    mode = Options.from_dict({"mode": "generate", **asked}).mode
    if source.is_fixed:
        workload = source.workload(asked)
        mode = workload.mode
    if mode == "train":
        raise RuncastError('a model under load does not train. Leave mode out, or make it "generate" or "forward".')
    if source.is_fixed:
        return workload
    one_pass = source.workload({**asked, **_ONE_PASS})
    known = source.at_hand(one_pass)
    if mode == "forward" or ("mode" not in asked and known and known.checkpoint.lacks_generate):
        return one_pass
    generation = source.workload({**asked, **SHORT_GENERATION})
    try:
        trace = source.trace(generation)
    except NoGenerate:
        if "mode" in asked:
            raise
        return one_pass
    if has_encoder(trace):  # the seq of one that takes no text is only its decoder's prompt
        return generation if takes_text(trace) else replace(generation, seq=None, image_size=asked.get("image_size"))
    try:
        check_servable(trace)
    except RuncastError:  # BERT's config that names no head gets one that generates, if it is asked to
        if "mode" not in asked and source.trace(one_pass).checkpoint.lacks_generate:
            return one_pass
    return generation


def _mean_length(trace: Trace) -> int:
    lengths = trace.options.lengths or (1,)
    return round(sum(lengths) / len(lengths))


def _traffic_of_profile(trace: Trace, load: Load) -> Traffic:
    """It brings its lengths as defaults, and its images if it has any."""
    if load.images:
        raise RuncastError("a saved profile keeps the images that it was made with. Give the model for others.")
    traffic = Traffic(load, _mean_length(trace), trace.options.new_tokens or 1)
    if traffic.listed.images is not None:
        raise RuncastError("the requests have images, which a saved profile cannot add. Give the model instead.")
    if tower_modules(trace):
        traffic.images, traffic.pictured = 1, trace
    return traffic


def _traffic_with_images(pictured: Source, asked: Mapping[str, Any], load: Load) -> Traffic:
    """A prompt's length counts its images' tokens too."""
    traffic = None if load.images and not load.requests else Traffic(load)
    if traffic and not load.images and traffic.listed.images is None:
        return traffic
    one_image = {**asked, **SHORT_GENERATION, "seq": None, "image_size": asked.get("image_size")}
    trace = pictured.trace(pictured.workload(one_image))
    image_tokens = (load.images or 0) * trace.checkpoint.image_tokens
    traffic = traffic or Traffic(load, image_tokens + USUAL_PROMPT_TOKENS)
    counts = traffic.images if traffic.listed.images is None else traffic.listed.images
    if (traffic.listed.prompts <= counts * trace.checkpoint.image_tokens).any():
        raise RuncastError(
            f"a prompt's length counts its images' tokens too, and each image has {trace.checkpoint.image_tokens:,}. "
            "Make the prompts longer than that."
        )
    traffic.pictured = trace
    return traffic


def _traffic_of_traced_steps(source: Source, trace: Trace, load: Load) -> Traffic:
    generates = trace.options.mode == "generate"
    has_length = takes_text(trace) if generates else bool(trace.options.lengths)
    lengths = tuple(name for name, applies in zip(LENGTHS, (has_length, generates), strict=True) if applies)
    refused = dict.fromkeys(_FOR_PREFIXES, "shares no prefixes") | {"images": "takes no images in its prompts"}
    if not generates:
        refused["new_tokens"] = "does not generate"
    if not has_length:
        refused["seq"] = "takes inputs of one size"
    if not lengths:
        refused["length_spread"] = "takes inputs of one size"
    for name, reason in refused.items():
        if getattr(load, name):
            raise RuncastError(f"{trace.name} {reason}, so its load has no {name}. Leave that out.")
    seq = _mean_length(trace)
    if generates and not has_length:
        seq = encoded_positions(trace)
    elif generates and not source.is_fixed:
        seq = min(USUAL_PROMPT_TOKENS, (trace.max_context or USUAL_PROMPT_TOKENS * 2) // 2)
    answer = {"new_tokens": trace.options.new_tokens or 1} if source.is_fixed or not generates else {}
    traffic = Traffic(load, seq, **answer, lengths=lengths, shares_prefixes=False)
    if has_length and not takes_text(trace):
        traffic.input_unit = "samples"  # of a waveform
    return traffic
