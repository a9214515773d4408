"""One side of `speed machinery`. For each line of input it takes a step and prints the seconds."""

import sys
import time
from unittest import mock

import steadydet
from steadydet.core.host_settings import dedicate_process
from steadydet.memory.allocator import use_huge_pages

started = time.perf_counter()


def wait_for_turn():
    global started
    print(time.perf_counter() - started, flush=True)
    input()
    started = time.perf_counter()


def bare_loop(training):
    from steadydet.engine.step import backward_pass

    learner, device = training._learner, training._place.device
    training._place.watch.close()
    while True:
        wait_for_turn()
        learner.zero_gradients()
        batch, samples = training._feed.next_batch()
        backward_pass(learner, device, *training._feed.upload(samples, batch.canvas), 1)
        learner.finish_gradients(float(learner.gradient_norm()))
        learner.update(0.1)


def main(kind, data, out, steps):
    if kind == "bare":
        mock.patch("steadydet.runtime.workplace.make_allocation_predictable").start()
    else:
        dedicate_process(), use_huge_pages()  # As the command does before it imports torch.
    from steadydet.training.loop import Training

    def step_in_turn(training, step=Training._step):
        wait_for_turn()
        step(training)

    Training._step = bare_loop if kind == "bare" else step_in_turn
    options = {"model": "faster-rcnn-r18", "weights": "none", "size": 640, "batch": 1}
    options["set"] = {"report.html": False}  # Drawing the report has a separate time budget.
    steadydet.train(data=data, out=out, steps=int(steps), val_split=0, quiet=True, **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
