"""`steadydet.write_report`: draw a run folder as one page, without torch."""

import os
from pathlib import Path
from typing import Any

from steadydet.core.errors import InputError, explained
from steadydet.core.files import is_held
from steadydet.report.page.write import write_page


def write_report(
    run: str | os.PathLike[str], *, out: str | os.PathLike[str] | None = None
) -> dict[str, Any]:
    """Draw a live, finished or killed run as one page: `out`, or by default `run/report.html`."""
    folder = Path(os.path.expanduser(run))
    if not os.path.isfile(folder / "events.jsonl"):
        cause = "has no events.jsonl" if os.path.exists(folder) else "does not exist"
        raise InputError(f"{folder} {cause}. Name a run folder: the --out of `steadydet train`.")
    page = folder / "report.html" if out is None else Path(os.path.expanduser(out))
    if page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {page}: name a file that ends in .html.")
    lock = folder / ".lock"
    with explained(page, f"cannot draw {folder} here", "Choose another file with --out."):
        return write_page(folder, page, is_running=lock.exists() and is_held(lock))
