"""Skipping micro-batches where a library counts them: accelerate, the Trainer of transformers, and Lightning."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from runcast.sources.emulation.ahead import probes
from runcast.sources.emulation.ahead.counters import set_local
from runcast.sources.emulation.ahead.micro_batches import MicroBatches, PassLog
from runcast.sources.emulation.patching import around, on_import
from runcast.sources.emulation.user_code import variables_of


def skip_in_trainers(passes: PassLog, generations: Sequence[range]) -> None:
    _follow_accelerate()
    _skip_in_transformers(passes, generations)
    _skip_in_lightning(passes)


def _follow_accelerate() -> None:
    """The loop is the script's own, and only the count is the library's."""
    report = probes.accumulation_counter("step")

    @on_import("accelerate.accelerator")
    def follow(module: Any) -> None:
        @around(module.Accelerator, "_do_sync")
        def count(original: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
            original(accelerator, *args, **kwargs)
            report(accelerator, accelerator.gradient_state.num_steps)


def _skip_in_transformers(passes: PassLog, generations: Sequence[range]) -> None:
    class StepBatches(list[Any]):
        """The Trainer fetches all of a step's batches first, and counts them off in its variable `step`."""

        def __iter__(self) -> Iterator[Any]:
            micro_batches, generated, at = MicroBatches(passes), len(generations), 0
            while at < len(self):
                # A trainer that generates does so once in so many calls, which it counts itself.
                may_skip = micro_batches.end_one() and micro_batches.is_current and len(generations) == generated
                if may_skip and micro_batches.are_sampled and (count := len(self) - at - 1) > 1:
                    frame = sys._getframe(1)
                    if type(step := variables_of(frame).get("step")) is int:
                        self.skipped, self[at:-1] = self[at:-1], []  # they stay on the GPU until the step ends
                        set_local(frame, "step", step + count)
                        micro_batches.skip(count)
                yield self[at]
                at += 1

    @on_import("transformers.trainer")
    def follow(module: Any) -> None:
        @around(module.Trainer, "get_batch_samples")
        def fetch(original: Any, *args: Any, **kwargs: Any) -> Any:
            batches, *rest = original(*args, **kwargs)
            passes.loads_all = True
            return StepBatches(batches), *rest


def _skip_in_lightning(passes: PassLog) -> None:
    def advance(original: Any, loop: Any, fetcher: Any) -> Any:
        micro_batches = vars(loop).get("runcast_micro_batches")
        if micro_batches is None or not micro_batches.is_current:
            loop.runcast_micro_batches = MicroBatches(passes)
        elif micro_batches.end_one() and micro_batches.are_sampled and (count := _batches_to_spare(loop)) > 1:
            fetcher.fetched += count
            for tracker in (loop.batch_progress.current, loop.batch_progress.total):
                for name in ("ready", "started", "processed", "completed"):
                    setattr(tracker, name, getattr(tracker, name) + count)
            micro_batches.skip(count)
        return original(loop, fetcher)

    @on_import("lightning.pytorch.loops.training_epoch_loop", "pytorch_lightning.loops.training_epoch_loop")
    def follow(module: Any) -> None:
        if hasattr(module, "_TrainingEpochLoop"):
            around(module._TrainingEpochLoop, "advance")(advance)


def _batches_to_spare(loop: Any) -> int:
    """Before the one that ends the step or the epoch, or that an evaluation follows."""
    trainer, done = loop.trainer, loop.batch_progress.current.ready
    periods = (trainer.accumulate_grad_batches, trainer.num_training_batches, trainer.val_check_batch)
    return min(period - done % period for period in periods if type(period) is int and period) - 1
