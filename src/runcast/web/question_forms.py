"""What a visitor can ask: five short forms by purpose, and one with every option for each command."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from runcast.jobs.local.limits import READING_TOKENS_PER_SECOND
from runcast.jobs.plan import FOR_A_RATE, MAX_DEVICES_FOR_A_RATE, TRAINING_TOKENS
from runcast.jobs.planning.serving_options import SEARCH_OPTIONS
from runcast.runtimes.local.generation import USUAL_NEW_TOKENS, USUAL_PROMPT_TOKENS
from runcast.web.question_fields import CONFIG, FOLDS, declared_for, field_of, fields_for
from runcast.web.web_forms import Field

Changes = Mapping[str, Mapping[str, Any]]  # by the name of a field: what is different about it on one form


@dataclass(frozen=True, kw_only=True)
class QuestionForm:
    path: str
    title: str
    brings: str  # what the answer will say
    command: str
    button: str
    first: Sequence[str]  # the fields that are not folded away
    more: Collection[str] | None = None  # the others; None for all that the command takes
    implied: Mapping[str, str] = field(default_factory=dict)  # options that the form has no need to ask for
    needs_one_of: Sequence[str] = ()
    changes: Changes = field(default_factory=dict)

    def fields(self, devices: Sequence[str] = ()) -> list[Field]:
        known = fields_for(self.command, devices)
        known |= {name: replace(known[name], **changes) for name, changes in self.changes.items()}
        folded = [
            each
            for name, each in known.items()
            if name not in (*self.first, CONFIG.name) and (self.more is None or name in self.more)
        ]
        folded.sort(key=lambda each: list(FOLDS).index(each.fold))
        return [*(replace(known[name], fold="") for name in self.first), CONFIG, *folded]


_STEP = {name: field_of(each) for name, each in declared_for("predict").items()}
_LOAD = {name: field_of(each) for name, each in declared_for("simulate").items()}
_MAX_DEVICES = field_of(declared_for("plan")["max_devices"]).blank

_CLUSTER = ("interconnect", "gpus_per_node", "network", "price")
_MODEL = ("dtype", "quantize", "task", "image_size")
_TRAINING = (*FOLDS["Training"], "engine", "attention", "channels_last", "samples", "images")
_TRAINED_BY = {"engine": {"choices": ("eager", "compiled"), "about": "compiled is torch.compile."}}
_PROMPT_AND_ANSWER: Changes = {
    "seq": {"title": "Prompt tokens", "blank": _LOAD["seq"].blank, "about": "", "parse": _LOAD["seq"].parse},
    "new_tokens": {"title": "Answer tokens", "blank": _LOAD["new_tokens"].blank, "about": ""},
}
_CHOSEN_BY_THE_PLAN = {"blank": "the best"}
_PLANNED_FRAMEWORK = "torchtitan"
# A plan at a global batch settles these itself.
_AT_A_GLOBAL_BATCH: Changes = {
    "recompute": {"blank": "", "about": "What is run again in the backward pass. With --global-batch, each is tried."},
    "master_weights": {
        "blank": "",
        "about": "Keep 16-bit weights in fp32 too. Default: yes with --global-batch, unless a framework is named.",
    },
    "sync_each_batch": {
        "blank": "",
        "about": "With FSDP, reduce gradients after each pass. Default: yes with --global-batch, where possible.",
    },
}

RUN = QuestionForm(
    path="/run",
    title="Run a model",
    brings="Whether it fits on a device, how long a batch takes, what that costs, and what would make it faster.",
    command="predict",
    button="Predict",
    first=("model", "on", "mode", "batch", "seq", "new_tokens"),
    more=(
        *(*_MODEL, "engine", "engine_version", "attention", "channels_last", "steps", "guidance", "images"),
        *("tp", "pp", "ep", "dp", *_CLUSTER, "tokens", "samples"),
    ),
    changes={
        "mode": {"choices": ("forward", "generate"), "about": "One pass, or a prompt and its answer."},
        "batch": {"about": "Samples or requests."},
        "seq": {"about": "In each of them."},
        "new_tokens": {"about": "Only when it generates."},
        "engine_version": {"about": _LOAD["engine_version"].about},
    },
)
FINE_TUNE = QuestionForm(
    path="/fine-tune",
    title="Fine-tune a model",
    brings=(
        "Whether training fits on a device, and what would make it fit. Job tokens bring the hours and the cost of "
        "the whole job."
    ),
    command="predict",
    button="Predict",
    first=("model", "on", "tokens", "seq", "batch", "dp", "lora_rank", "quantize"),
    more=(*_MODEL, *_TRAINING, *FOLDS["Parallelism"], *_CLUSTER),
    implied={"mode": "train"},
    changes={
        **_TRAINED_BY,
        "tokens": {"about": "All that it trains on, such as 300M."},
        "seq": {"title": "Sample tokens", "about": "The length of a sample."},
        "batch": {"about": "Samples in a pass on each GPU."},
        "dp": {"about": "GPUs that each run the batch."},
        "lora_rank": {"blank": "no LoRA", "about": "Such as 16."},
        "quantize": {"blank": "as published", "about": "int4 with LoRA is QLoRA."},
    },
)
PRE_TRAIN = QuestionForm(
    path="/pre-train",
    title="Pre-train a model",
    brings=(
        "The cheapest cluster and parallel layout. The global batch brings the settings to paste into the framework, "
        "and job tokens bring the days and the cost."
    ),
    command="plan",
    button="Plan",
    first=("model", "on", "global_batch", "seq", "tokens", "max_devices", "max_job_seconds", "framework"),
    more=(
        *("dtype", "quantize", "task", "image_size", *_CLUSTER, "max_job_cost", "max_memory_bytes"),
        *(name for name in _TRAINING if not name.startswith("lora")),
    ),
    implied={"mode": "train"},
    needs_one_of=("global_batch",),
    changes={
        **_TRAINED_BY,
        **_AT_A_GLOBAL_BATCH,
        "global_batch": {"blank": "", "about": "Needed. Samples in each optimizer step, such as 512."},
        "seq": {"title": "Sample tokens", "blank": str(TRAINING_TOKENS), "about": "Fewer if the model takes fewer."},
        "tokens": {"about": "All that it trains on, such as 1T."},
        "max_devices": {"about": "The most to use together."},
        "max_job_seconds": {"about": "For the whole job, such as 30d."},
        "framework": {"blank": _PLANNED_FRAMEWORK, "about": "Or PyTorch, for a model without text."},
    },
)
SERVE = QuestionForm(
    path="/serve",
    title="Serve a model",
    brings="The cheapest GPUs for a rate of requests, their latency and cost, and the command that starts them.",
    command="plan",
    button="Plan",
    first=("model", "on", "rate", "max_devices", "seq", "new_tokens", "max_prefill_seconds", "max_decode_step_seconds"),
    more=(*_MODEL, "engine", "engine_version", "max_latency_seconds", *FOR_A_RATE, *SEARCH_OPTIONS, *_CLUSTER),
    needs_one_of=("rate",),
    changes={
        **_PROMPT_AND_ANSWER,
        "rate": {"blank": "", "about": "Needed. Such as 20."},
        "max_devices": {"blank": str(MAX_DEVICES_FOR_A_RATE), "about": "The most to use together."},
        "max_latency_seconds": {"about": "Of a whole request, such as 10s."},
        "max_prefill_seconds": {"about": "Such as 500ms."},
        "max_decode_step_seconds": {"about": "Such as 30ms."},
        "engine": {name: getattr(_LOAD["engine"], name) for name in ("blank", "choices", "about")},
        "engine_version": {"about": _LOAD["engine_version"].about},
    },
)
LOCAL = QuestionForm(
    path="/local",
    title="Use your own machine",
    brings=(
        "Which models llama.cpp or MLX runs on it, and how fast. A model brings its best quantisation and the command "
        "that starts it."
    ),
    command="local",
    button="What runs",
    first=("on", "model", "engine", "quantize", "seq", "min_throughput", "host"),
    changes={
        "seq": {"title": "Prompt tokens", "blank": str(USUAL_PROMPT_TOKENS), "about": ""},
        "new_tokens": {"title": "Answer tokens", "blank": str(USUAL_NEW_TOKENS), "about": ""},
        "min_throughput": {
            "title": "Min tokens/s",
            "about": f"Without one, a named model aims for {READING_TOKENS_PER_SECOND}.",
        },
        "ctx_size": _CHOSEN_BY_THE_PLAN | {"about": "llama.cpp: the context of each sequence."},
        "ubatch_size": _CHOSEN_BY_THE_PLAN | {"about": "Tokens of a prompt in a step."},
        "cache_type": _CHOSEN_BY_THE_PLAN,
    },
)
PREDICT = QuestionForm(
    path="/predict",
    title="Predict",
    brings="The time, memory and cost of a setup that you have chosen.",
    command="predict",
    button="Predict",
    first=("model", "on", "mode", "batch", "seq", "new_tokens", "dtype", "engine"),
)
PLAN = QuestionForm(
    path="/plan",
    title="Plan",
    brings=(
        "The cheapest device, batch and layout within your limits. Requests per second bring a server's command, and a "
        "global batch brings the framework's settings."
    ),
    command="plan",
    button="Plan",
    first=("model", "on", "mode", "batch", "seq", "new_tokens", "rate", "global_batch", "tokens", "max_devices"),
    # Each of these has another default in a plan for a rate, so no one value can stand in its field.
    changes={
        "mode": {"blank": "", "about": f"Default: {_STEP['mode'].blank}, or generate with --rate."},
        "batch": _CHOSEN_BY_THE_PLAN,
        "seq": {
            "blank": "",
            "about": (
                f"Default: {_STEP['seq'].blank}, or {_LOAD['seq'].blank} with --rate, or {TRAINING_TOKENS} with "
                "--global-batch."
            ),
        },
        "new_tokens": {
            "blank": "",
            "about": f"Default: {_STEP['new_tokens'].blank}, or {_LOAD['new_tokens'].blank} with --rate.",
        },
        "max_devices": {"blank": "", "about": f"Default: {_MAX_DEVICES}, or {MAX_DEVICES_FOR_A_RATE} with --rate."},
        "engine": {"blank": "", "about": f"Default: {_STEP['engine'].blank}, or {_LOAD['engine'].blank} with --rate."},
        "framework": {
            "blank": "",
            "about": f"Default: {_STEP['framework'].blank}, or {_PLANNED_FRAMEWORK} with --global-batch.",
        },
        **_AT_A_GLOBAL_BATCH,
        "rate": {"about": ""},
        "global_batch": {"blank": "not set"},
    },
)
SIMULATE = QuestionForm(
    path="/simulate",
    title="Simulate",
    brings="The latency and throughput under load of servers that you have chosen.",
    command="simulate",
    button="Simulate",
    first=("model", "on", "rate", "concurrency", "seq", "new_tokens", "engine", "tp"),
    needs_one_of=("rate", "concurrency"),
    changes={**_PROMPT_AND_ANSWER, "rate": {"about": "Give this or --concurrency."}, "engine": {"about": ""}},
)

BY_PURPOSE = (RUN, FINE_TUNE, PRE_TRAIN, SERVE, LOCAL)
WITH_EVERY_OPTION = (PREDICT, PLAN, SIMULATE)
FORMS = {form.path: form for form in (*BY_PURPOSE, *WITH_EVERY_OPTION)}
