"""Hand each step its samples. A GPU gets the start of the next batch while it finishes this one."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import islice, tee
from operator import is_

from steadydet.data.loading.batches import BatchPlan, TrainingBatches
from steadydet.data.loading.sample import Sample
from steadydet.engine.upload import upload_labelled
from steadydet.models.batch import BatchTargets, Images
from steadydet.runtime.governor import Governor
from steadydet.runtime.out_of_memory import Exhausted, attempt


class Feed:
    def __init__(self, batches: TrainingBatches, steps: range, governor: Governor) -> None:
        self._governor, self._part = governor, governor.ranks.part
        self._plans, loaded_plans = tee(map(batches.plan, steps))
        self._next_plan = next(self._plans, None)
        # A rank with no share of the batch would plan the whole run in search of a job.
        has_share = batches.batch > governor.ranks.rank
        jobs = (job for plan in loaded_plans for job in plan.jobs[self._part])
        self._samples = governor.samples(jobs if has_share else ())
        self._early: list[Sample] = []  # The start of the next batch.
        self._sent: tuple[Images, BatchTargets] | None = None
        self._sent_samples: Sequence[Sample] = ()
        self.waited_seconds = 0.0  # For the loader, in all.

    def next_batch(self) -> tuple[BatchPlan, list[Sample]]:
        """The whole batch's plan, and this rank's samples."""
        plan, self._next_plan = self._next_plan, next(self._plans, None)
        assert plan
        self._take(len(plan.jobs[self._part]))
        samples, self._early = self._early, []
        return plan, samples

    def upload(
        self, samples: Sequence[Sample], canvas: tuple[int, int]
    ) -> tuple[Images, BatchTargets]:
        """A micro-batch, with its most crowded images first; see `matching.chunks`."""
        sent, sent_samples = self._sent, self._sent_samples
        self._sent, self._sent_samples = None, ()
        if sent and len(samples) == len(sent_samples) and all(map(is_, samples, sent_samples)):
            return sent
        del sent  # It was sent for another micro-batch size.
        ordered = sorted(samples, key=lambda sample: -sample.object_count)
        return upload_labelled(self._governor.device, ordered, canvas)

    def send_ahead(self) -> None:
        """Call with a step's work queued. The GPU then does not wait for the next upload."""
        plan = self._next_plan
        if self._early or not plan or not self._governor.device.works_apart:
            return
        self._take(min(self._governor.pace.micro_batch, len(plan.jobs[self._part])))
        if self._early and all(sample.fault is None for sample in self._early):
            with suppress(Exhausted):  # The step will upload it, and has its ways to make room.
                self._sent = attempt(partial(self.upload, self._early, plan.canvas))
                self._sent_samples = tuple(self._early)

    def close(self) -> None:
        self._samples.close()

    def _take(self, count: int) -> None:
        """Until `count` samples of the next batch are at hand."""
        start = time.perf_counter()
        self._early += islice(self._samples, count - len(self._early))
        self.waited_seconds += time.perf_counter() - start
