"""Give each step its samples. A GPU receives the next micro-batch while it finishes this step."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import islice, tee
from operator import is_

from steadydet.core.errors import InputError
from steadydet.data.loading.batches import BatchPlan, TrainingBatches
from steadydet.data.loading.sample import Sample
from steadydet.data.loading.user_transform import Transform, transformed
from steadydet.engine.upload import upload_labelled
from steadydet.models.batch import BatchTargets, Images
from steadydet.runtime.governor import Governor
from steadydet.runtime.out_of_memory import Exhausted, attempt


class Feed:
    def __init__(
        self,
        batches: TrainingBatches,
        steps: range,
        governor: Governor,
        transform: Transform | None,
    ) -> None:
        self._transform = transform
        self._transform_error: InputError | None = None
        self._governor, self._part = governor, governor.ranks.part
        self._plans, loaded_plans = tee(map(batches.plan, steps))
        self._next_plan = next(self._plans, None)
        # A rank with no share of the batch would plan the whole run in search of a sample.
        has_share = batches.batch > governor.ranks.rank
        members = (member for plan in loaded_plans for member in plan.members[self._part])
        self._samples = governor.samples(members if has_share else ())
        self._early: list[Sample] = []  # The first samples of the next batch.
        self._sent: tuple[Images, BatchTargets] | None = None
        self._sent_samples: Sequence[Sample] = ()
        self.waited_seconds = 0.0  # The total time spent waiting for the loader.

    def next_batch(self) -> tuple[BatchPlan, list[Sample]]:
        """The whole batch's plan, and this rank's samples."""
        plan, self._next_plan = self._next_plan, next(self._plans, None)
        assert plan
        self._take(len(plan.members[self._part]))
        if (
            self._transform_error
        ):  # It waits until now, since a run can be saved only between steps.
            raise self._transform_error
        samples, self._early = self._early, []
        return plan, samples

    def upload(
        self, samples: Sequence[Sample], canvas: tuple[int, int]
    ) -> tuple[Images, BatchTargets]:
        """Upload a micro-batch, with its most crowded images first as `matching.chunks` prefers."""
        sent, sent_samples = self._sent, self._sent_samples
        self._sent, self._sent_samples = None, ()
        if sent and len(samples) == len(sent_samples) and all(map(is_, samples, sent_samples)):
            return sent
        del sent  # The micro-batch size changed after this was sent ahead, so free its memory.
        ordered = sorted(samples, key=lambda sample: -sample.object_count)
        return upload_labelled(self._governor.device, ordered, canvas)

    def send_ahead(self) -> None:
        """Upload the next micro-batch while the GPU works, so that the next step need not wait."""
        plan = self._next_plan
        if self._early or not plan or not self._governor.device.works_apart:
            return
        self._take(min(self._governor.pace.micro_batch, len(plan.members[self._part])))
        if self._early and all(sample.fault is None for sample in self._early):
            with suppress(Exhausted):  # The next step uploads again, and can make room.
                self._sent = attempt(partial(self.upload, self._early, plan.canvas))
                self._sent_samples = tuple(self._early)

    def close(self) -> None:
        self._samples.close()

    def _take(self, count: int) -> None:
        """Wait until `count` samples of the next batch are loaded."""
        start = time.perf_counter()
        for sample in islice(self._samples, count - len(self._early)):
            try:
                sample = transformed(self._transform, sample) if self._transform else sample
            except InputError as error:
                self._transform_error = self._transform_error or error
            self._early.append(sample)
        self.waited_seconds += time.perf_counter() - start
