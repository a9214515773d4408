"""The end of `eval --out`: the tables, the pictures and the page about a model's errors."""

import gc
from pathlib import Path
from typing import Any

from steadydet.core.errors import plural
from steadydet.core.files import remove, unwritable_folder
from steadydet.core.reporter import Reporter
from steadydet.core.sizes import format_bytes
from steadydet.core.urls import without_secrets
from steadydet.inference.evaluation import Evaluator
from steadydet.memory.allocator import release_free_memory
from steadydet.memory.budget import Budget
from steadydet.memory.usage import held_bytes
from steadydet.metrics.analysis import Analysis
from steadydet.metrics.scorer import Scorer
from steadydet.report import analysis_files
from steadydet.report.analysis_files import IMAGES, LABEL_ERRORS, PAGE
from steadydet.report.drawing.examples import as_base64
from steadydet.report.page import DRAWING_BYTES
from steadydet.runtime.governor import Governor
from steadydet.runtime.workplace import GUARDED_SHARE


def diagnostics_of(
    analysis: Analysis, scorer: Scorer, evaluator: Evaluator, governor: Governor
) -> dict[str, Any]:
    """What a run stores as its diagnostics, and the most doubted labels."""
    diagnostics, store = analysis.result(scorer.tallies), evaluator.split.store
    threshold = diagnostics["threshold"]
    worst = [
        evaluator.caption(example, threshold)
        | {"jpeg": as_base64(evaluator.picture(example, threshold, governor))}
        for example in analysis.worst
    ]
    doubted = []
    for suspect, example in analysis.most_doubted:
        # The detection that raised the doubt scores at least that much, so it is drawn.
        picture = evaluator.picture(example, min(threshold, suspect.doubt), governor, suspect.xywh)
        doubted.append(
            {
                "name": without_secrets(store.image_name(example.image)),
                "jpeg": as_base64(picture),
                "meaning": analysis_files.meaning(suspect, store),
                "doubt": suspect.doubt,
            }
        )
    return diagnostics | {
        "names": list(map(str, store.classes)),
        "worst": worst,
        "doubted": doubted,
    }


def write_tables(
    folder: Path, analysis: Analysis, evaluator: Evaluator, threshold: float, reporter: Reporter
) -> None:
    try:
        analysis_files.write_tables(folder, analysis, evaluator.split.store, threshold)
    except OSError as error:
        raise unwritable_folder(folder, error) from error
    listed, count = len(analysis.suspects()), analysis.suspect_count
    reporter.note(
        f"{folder / IMAGES} counts each image's errors at a threshold of {threshold:.2f}. "
        f"{folder / LABEL_ERRORS} lists {plural(listed, 'place')} to check, worst first"
        f"{f', of {count:,} in all' * (count > listed)}."
    )


def write_page(folder: Path, content: dict[str, Any], ram: Budget, reporter: Reporter) -> None:
    """Call once the model is released, since the memory plan keeps no room for drawing."""
    gc.collect()
    release_free_memory()
    path = folder / PAGE
    if held_bytes() + DRAWING_BYTES > GUARDED_SHARE * ram.bytes:
        remove(path)  # An earlier page would pass for this evaluation's.
        reporter.note(f"Could not draw {path}. Raise --ram by {format_bytes(DRAWING_BYTES)}.")
        return
    from steadydet.report.page.write import write_analysis_page

    try:
        write_analysis_page(path, **content)
    except OSError as error:
        raise unwritable_folder(folder, error) from error
    reporter.note(f"Open {path} to see the errors.")
