"""llama.cpp or MLX, as it starts for a job: with its weights, its settings and its split."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from runcast.base.errors import RuncastError
from runcast.hardware.device import Device
from runcast.hardware.machines import cpu_of, usual_host
from runcast.runtimes.local.building import local_model
from runcast.runtimes.local.cache_sizes import padded_cells
from runcast.runtimes.local.fitting_in import fitted_split, memory_uses
from runcast.runtimes.local.generation import USUAL_NEW_TOKENS, USUAL_PROMPT_TOKENS, Generation, generation_shapes
from runcast.runtimes.local.memory_use import MemoryUse
from runcast.runtimes.local.model import LocalModel
from runcast.runtimes.local.preset_outlines import preset_outline
from runcast.runtimes.local.settings import FLOAT_TYPES
from runcast.runtimes.local.setup import LocalSetup
from runcast.runtimes.local_facts import LocalEngine
from runcast.runtimes.step_shape import StepShape
from runcast.step.costs.local.local_model import LocalCostModel
from runcast.step.costs.local.parameters import default_local_parameters
from runcast.step.job import Job, LocalWeights


@dataclass(frozen=True, eq=False)
class LocalStart:
    job: Job
    engine: LocalEngine
    model: LocalModel
    generation: Generation
    setup: LocalSetup
    device: Device  # the GPU, or the CPU if no GPU is used
    host: Device  # the CPU

    @property
    def is_split(self) -> bool:
        """Whether a GPU is used, and some of the layers' weights stay on its host."""
        has_host_experts = bool(self.setup.n_cpu_moe and self.model.experts_per_token)
        return self.setup.gpus > 0 and (has_host_experts or self.setup.n_gpu_layers <= len(self.model.layers))

    @cached_property
    def memory(self) -> tuple[MemoryUse, ...]:
        return memory_uses(self.model, self.setup, self.device, self.host)

    def shapes(self) -> tuple[StepShape, ...]:
        stages = 1 if self.is_split else max(self.setup.gpus, 1)
        return generation_shapes(self.generation, self.setup.ubatch_size, stages)

    def cost_model(self, device: Device) -> LocalCostModel:
        job = self.job
        era, parameters = self.engine.era_of(job.choice.engine_version, device.is_cpu), job.local_parameters
        return LocalCostModel.of(device, job.runtime.name, era, self.setup, parameters or default_local_parameters())

    def assumptions(self) -> Iterator[str]:
        if self.is_split and not self.job.host and not self.setup.is_unified:
            yield f"The host is taken to be {self.host.title}. Name yours with --host."
        for device in dict.fromkeys((self.device, self.host) if self.is_split else (self.device,)):
            if device.assumptions:
                yield f"Assumed for {device.name}: {', '.join(device.assumptions)}."
        if len(set(self.job.workload.lengths)) > 1:
            yield "The prompts are priced at their mean length."
        if self.setup.cache_type not in FLOAT_TYPES:
            yield "No measured run had a quantised cache. Its time follows from its size."


def generation_of(job: Job) -> Generation:
    workload = job.workload
    lengths = workload.lengths or (USUAL_PROMPT_TOKENS,)
    prompt_tokens = round(sum(lengths) / len(lengths))
    return Generation(workload.batch or 1, job.local.depth or 0, prompt_tokens, workload.new_tokens or USUAL_NEW_TOKENS)


def model_of(job: Job) -> LocalModel:
    """Raises RuncastError if the engine cannot run the model, on any device."""
    weights = job.weights or LocalWeights()
    traced = (weights.preset and preset_outline(weights.preset)) or job.trace
    return local_model(traced, job.runtime.name, weights.quantize, weights.file, job.local.file_bytes)


def context_of(job: Job) -> int:
    generation = generation_of(job)
    needed = generation.context - generation.prompt_tokens + max(job.workload.lengths or (generation.prompt_tokens,))
    if job.local.ctx_size and job.local.ctx_size < needed:
        raise RuncastError(f"ctx_size is {job.local.ctx_size:,}, but each sequence has {needed:,} tokens.")
    return padded_cells(job.local.ctx_size or needed)


def start_local(job: Job) -> LocalStart:
    """Raises RuncastError if the engine does not run on the job's device in that way."""
    engine, settings, model = job.runtime.local, job.local, model_of(job)
    assert engine is not None
    host, backend = _host_of(job), _backend_of(job, engine)
    device = host if backend == "cpu" else job.device
    if (settings.gpus or 1) > 1 and (device.is_cpu or device.is_unified):
        raise RuncastError(f"{job.device.name} has no room for further GPUs. Leave gpus out.")
    if device.is_cpu and settings.n_gpu_layers:
        raise RuncastError(f"{device.name} is a CPU, so it takes no n_gpu_layers. Name the GPU, and it as the host.")
    generation = generation_of(job)
    setup = LocalSetup(
        backend=backend,
        gpus=0 if device.is_cpu else settings.gpus or 1,
        is_unified=device.is_unified,
        n_gpu_layers=len(model.layers) + 1 if settings.n_gpu_layers is None else settings.n_gpu_layers,
        n_cpu_moe=min(settings.n_cpu_moe or 0, len(model.layers)) if model.experts_per_token else 0,
        threads=settings.threads or _usual_threads(host),
        sequences=generation.sequences,
        context=context_of(job),
        ubatch_size=settings.ubatch_size or engine.ubatch_size,
        flash_attention=settings.flash_attn is not False,
        cache_type=settings.cache_type or "f16",
    )
    if device.is_cpu:
        setup = replace(setup, n_gpu_layers=0, n_cpu_moe=0)
    elif engine.splits and settings.n_gpu_layers is None and settings.n_cpu_moe is None:
        setup = fitted_split(model, setup, device, host)
    return LocalStart(job, engine, model, generation, setup, device, host)


def _host_of(job: Job) -> Device:
    device = job.device
    if device.processor is not None:
        return cpu_of(device)
    if device.calibration is not None and not device.flops_per_second:
        raise RuncastError(f"{device.name} has only timings of PyTorch. Describe it with `runcast devices add`.")
    return cpu_of(job.host) if job.host else usual_host(device)


def _backend_of(job: Job, engine: LocalEngine) -> str:
    device, chosen = job.device, job.local.backend
    own = engine.backends.get("cpu" if device.is_cpu else device.vendor)
    if not own:
        raise RuncastError(f"{job.runtime.name} runs on Apple's GPUs, and {device.name} is none. Choose llama.cpp.")
    choices = dict.fromkeys((*own, *engine.backends.get("cpu", ())))
    if chosen and chosen not in choices:
        raise RuncastError(
            f"{job.runtime.name} has no {chosen} backend for {device.name}. Choose {' or '.join(choices)}."
        )
    if device.architecture.startswith("cdna"):  # these have no driver for Vulkan
        return chosen or "rocm"
    return chosen or own[0]


def _usual_threads(cpu: Device) -> int:
    """llama.cpp leaves out the efficiency cores of Intel's and Apple's chips, and takes all of any other."""
    assert cpu.processor is not None
    fastest = cpu.processor.cores[0]
    is_hybrid = fastest.design.endswith("cove") or fastest.design.startswith("apple")
    return fastest.count if is_hybrid else cpu.processor.core_count
