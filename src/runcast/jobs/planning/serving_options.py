"""What a plan for a rate may try, beside layouts and the limits of a step."""

from dataclasses import field, replace
from typing import Any

from runcast.base.errors import RuncastError
from runcast.base.options import Share, declared, option, options_of, take


@declared
class ServingSearch:
    separate_prefill: bool | None = option(
        None,
        "Always, or never, give prompts (prefill) and later tokens (decode) servers of their own. Default: only "
        "where that saves a tenth of the cost.",
    )
    try_speculation: bool | None = option(
        None,
        "Try speculative decoding. Default: if the checkpoint has layers that draft tokens, or --acceptance-rate is "
        "given.",
    )
    try_fp8_cache: bool = option(False, "Also try an fp8 cache, which changes the model's answers a little.")
    # The user's `acceptance_rate`, where the number of draft tokens is left to the search.
    draft_acceptance: Share | None = field(default=None, metadata={"about": None})


def take_search(given: dict[str, Any]) -> ServingSearch:
    """Removes its options from those that were given."""
    search = take(ServingSearch, {name: given.pop(name) for name in SEARCH_OPTIONS if name in given})
    if "num_speculative_tokens" in given:
        if search.try_speculation is False:
            raise RuncastError("num_speculative_tokens turns speculation on, and try_speculation turns it off.")
        return search
    if search.try_speculation is False:
        return search
    return replace(search, draft_acceptance=given.pop("acceptance_rate", None))


SEARCH_OPTIONS = tuple(name for name in options_of(ServingSearch) if name != "draft_acceptance")
