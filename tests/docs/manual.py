"""The manual's pages, and the code in them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def text(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose(page):
    return _FENCE.sub("", text(page))


def spans(markdown):
    """The inline code."""
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", markdown)]


def snippets(page):
    """Each (language, code), in order. A fence with no language has a "shell" one for each line."""
    pieces = []
    for language, code in _FENCE.findall(text(page)):
        if language:
            pieces.append((language, code))
        else:
            lines = code.replace("\\\n", " ").splitlines()
            pieces += [("shell", line) for line in lines if line.partition("#")[0].strip()]
    return pieces


def how_to_pages():
    """The README, and the pages that the contents list under Start and How-to."""
    listed = text("docs/index.md").partition("## Reference")[0]
    return ["README.md", *(f"docs/{page}" for page in re.findall(r"\]\((\S+\.md)\)", listed))]


def our_arguments(line):
    """The arguments that a line gives steadydet, also through torchrun. None for other lines."""
    match = re.match(r"(?:(?:python|torchrun)\b.* -m )?steadydet( .*)", line)
    return shlex.split(match[1], comments=True) if match else None
