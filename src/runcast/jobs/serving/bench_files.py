"""What `vllm bench serve --save-result` writes, and the correction that it gives."""

from itertools import cycle
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AliasChoices, BaseModel, Field, ValidationError

from runcast.base.errors import RuncastError
from runcast.base.files.documents import read_json
from runcast.base.files.writing import StrPath
from runcast.jobs.serving.fleet import latencies, run_load
from runcast.jobs.serving.replica import Replica
from runcast.jobs.serving.request_files import MAX_REQUESTS
from runcast.jobs.serving.traffic import MOST_BURSTINESS, Load, Traffic

_MOST_CORRECTION = 5.0
_KEPT_UP = 0.9  # of the rate that was asked for
_ENOUGH_REQUESTS = 5000  # of a longer run, which is simulated a dozen times
_Time = Annotated[float, Field(gt=0, lt=1e12)]
_Count = Annotated[int, Field(ge=1, lt=2**53)]


class BenchResult(BaseModel):
    """`--metadata gpu=h100-sxm tp=2` adds the last two."""

    model_id: str = "this model"
    completed: Annotated[int, Field(ge=1, le=MAX_REQUESTS)]
    duration: _Time
    total_input_tokens: _Count
    total_output_tokens: _Count
    mean_tpot_ms: Annotated[float, Field(ge=0, lt=1e12)]
    request_rate: Annotated[float, Field(gt=0)] = float("inf")
    burstiness: Annotated[float, Field(gt=0)] = 1.0  # infinite for even gaps
    ramp_up_strategy: Literal["linear", "exponential"] | None = None
    ramp_up_start_rps: _Time | None = None
    ramp_up_end_rps: _Time | None = None
    max_concurrency: _Count | None = None
    input_lens: list[int] = []
    output_lens: list[int] = []
    gpu: str | None = Field(None, validation_alias=AliasChoices("gpu", "device"))
    tp: _Count | None = Field(None, validation_alias=AliasChoices("tp", "tensor_parallel_size"))

    def load(self) -> Load:
        lengths = [pair for pair in zip(self.input_lens, self.output_lens, strict=False) if min(pair) > 0]
        values: dict[str, Any] = {"requests": [{"input_tokens": i, "output_tokens": o} for i, o in lengths]}
        if not lengths:
            totals = {"seq": self.total_input_tokens, "new_tokens": self.total_output_tokens}
            values = {name: max(1, round(total / self.completed)) for name, total in totals.items()}
        count = min(self.completed, max(_ENOUGH_REQUESTS, 2 * (self.max_concurrency or 0)))
        if self.ramp_up_strategy:
            return self._ramp(lengths or [(values["seq"], values["new_tokens"])], count)
        # With both, the limit on the clients set the pace unless the run kept up with the rate.
        kept_up = self.completed / self.duration > _KEPT_UP * self.request_rate
        if self.request_rate < 1e9 and (kept_up or not self.max_concurrency):
            return Load(rate=self.request_rate, burstiness=self._burstiness, num_requests=count, **values)
        clients = min(self.max_concurrency or count, count)
        return Load(concurrency=clients, num_requests=count, **values)

    @property
    def _burstiness(self) -> float:
        return min(self.burstiness, MOST_BURSTINESS)

    def _ramp(self, lengths: list[tuple[int, int]], count: int) -> Load:
        """vLLM raises the rate from one request to the next, by equal steps or by equal factors."""
        if not (self.ramp_up_start_rps and self.ramp_up_end_rps):
            raise RuncastError("the measured run has a ramp-up, and lacks ramp_up_start_rps or ramp_up_end_rps.")
        spaced = np.linspace if self.ramp_up_strategy == "linear" else np.geomspace
        gaps = 1 / spaced(self.ramp_up_start_rps, self.ramp_up_end_rps, count)
        if self.max_concurrency and gaps.mean() * self.completed < _KEPT_UP * self.duration:
            raise RuncastError(
                f"the measured run's ramp-up may have been held back by its limit of {self.max_concurrency:,} clients, "
                "which cannot be simulated. Measure with a rate or with --max-concurrency alone."
            )
        arrivals = np.cumsum(gaps * np.random.default_rng(0).gamma(self._burstiness, 1 / self._burstiness, count))
        return Load(
            requests=[
                {"arrival_s": arrival, "input_tokens": prompt, "output_tokens": output}
                for arrival, (prompt, output) in zip(arrivals.tolist(), cycle(lengths), strict=False)
            ]
        )


def parse_bench(document: Any, source: object) -> BenchResult:
    try:
        return BenchResult.model_validate(document)
    except ValidationError as failure:
        error = failure.errors()[0]
        field = f"{error['loc'][0]}: " if error["loc"] else ""
        raise RuncastError(
            f"{source} is not a result of `vllm bench serve --save-result` ({field}{error['msg']})."
        ) from None


def read_bench(path: StrPath) -> BenchResult:
    return parse_bench(read_json(path), path)


def correction(replica: Replica, result: BenchResult) -> float:
    """The factor on every step under which the same load gives the measured time per output token."""
    traffic, measured = Traffic(result.load()), result.mean_tpot_ms / 1000

    def tpot(factor: float) -> float:
        times = latencies(run_load(replica.slowed(factor), traffic)).tpot
        if not (times.any() and measured):
            raise RuncastError("the measured run has no time per output token. Measure answers of 2 tokens or more.")
        return float(times[times > 0].mean())

    low, high = 1 / _MOST_CORRECTION, _MOST_CORRECTION
    if not tpot(low) < measured < tpot(high):
        raise RuncastError(
            f"the measured {result.mean_tpot_ms:.3g} ms a token on {replica.device.name} is far from the predicted "
            f"{tpot(1) * 1000:.3g} ms. Check that the model, its quantisation and tp are the same."
        )
    while high / low > 1.002:
        middle = (low * high) ** 0.5
        low, high = (middle, high) if tpot(middle) < measured else (low, middle)
    return float((low * high) ** 0.5)
