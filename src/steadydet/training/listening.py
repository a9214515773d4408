"""`train(on_event=...)`: a user's function sees each event, and may stop the run."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from steadydet.core.errors import InputError, brief
from steadydet.report.events import Event, Events

OnEvent = Callable[[Event], object]


@contextmanager
def listening(on_event: OnEvent | None, events: Events) -> Iterator[None]:
    """An error in `on_event` stops the run too, and is raised only once the run is saved."""
    errors: list[Exception] = []
    has_steps = False

    def listener(event: Event) -> None:
        nonlocal has_steps
        has_steps |= event["kind"] in ("step", "non_finite")
        try:
            answer = on_event(copy.deepcopy(event)) if on_event and not errors else None
        except Exception as error:
            errors.append(error)
            if not has_steps:  # There is nothing to save yet.
                raise
            answer = "stop"
        events.stop_requested |= isinstance(answer, str) and answer == "stop"

    if on_event is not None:
        if not callable(on_event):
            raise InputError(f"on_event={brief(on_event)}: give a function that takes one event.")
        events.listeners.append(listener)
    yield
    if errors:
        raise errors[0]
