"""The settings that trade memory for speed and change nothing that is learned."""

from dataclasses import dataclass, replace

from steadydet.core.sizes import format_bytes


@dataclass(frozen=True)
class Pace:
    micro_batch: int
    workers: int
    prefetch: int
    frugal: bool = False  # Use activation checkpointing, and smaller chunks in the heads.
    eval_batch: int = 1

    def with_less_loading(self) -> "Pace | None":
        if self.workers and self.prefetch:
            return replace(self, prefetch=0)
        return replace(self, workers=0, prefetch=0) if self.workers else None

    def with_smaller_micro_batch(self) -> "Pace | None":
        halved = (self.micro_batch + 1) // 2
        return replace(self, micro_batch=halved) if self.micro_batch > 1 else None

    def with_smaller_eval_batch(self) -> "Pace | None":
        return replace(self, eval_batch=self.eval_batch // 2) if self.eval_batch > 1 else None

    def made_frugal(self) -> "Pace | None":
        return None if self.frugal else replace(self, frugal=True)

    def change_from(self, old: "Pace") -> str:
        """Describe the one setting that differs from `old`."""
        if self.workers != old.workers:
            return f"loader workers {old.workers} -> {self.workers}"
        if self.prefetch != old.prefetch:
            return f"prefetch {format_bytes(old.prefetch)} -> {format_bytes(self.prefetch)}"
        if self.micro_batch != old.micro_batch:
            return f"micro-batch {old.micro_batch} -> {self.micro_batch}"
        if self.eval_batch != old.eval_batch:
            return f"evaluation batch {old.eval_batch} -> {self.eval_batch}"
        return f"activation checkpointing and small pieces {'on' if self.frugal else 'off'}"
