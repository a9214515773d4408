"""Each command's result as text for people."""

from typing import Any

from steadydet.core.errors import plural
from steadydet.core.sizes import format_bytes
from steadydet.report import text

plan = text.plan


def scores(result: dict[str, Any]) -> str:
    return f"{text.scores(result)}\n\nScored {plural(result['images'], 'image')}."


def training(summary: dict[str, Any]) -> str:
    ending = {"completed": "Finished", "early_stopped": "Out of patience", "interrupted": "Stopped"}
    lines = [
        f"{ending[summary['status']]} at step {summary['steps']:,} after "
        f"{text.duration(summary['seconds']['total'])}, holding at most "
        f"{format_bytes(summary['peak_ram_bytes'])} of RAM."
    ]
    for key, noun in (("skipped_steps", "skipped step"), ("unreadable_images", "unreadable image")):
        if summary[key]:
            lines.append(f"events.jsonl names {plural(summary[key], noun)}.")
    if summary["status"] == "interrupted":
        saved = summary["saved_step"] or 0
        return text.printable("\n".join([*lines, f"The same command resumes from step {saved:,}."]))
    best = f" (step {summary['best_step']:,}, scored above)" if summary["best_step"] else ""
    lines.append(f"The model{best}: {summary['run']}")
    if "pictures" in summary:
        lines.append(f"Pictures of its predictions: {summary['pictures']}")
    return f"{text.scores(summary)}\n\n{text.printable(chr(10).join(lines))}".lstrip("\n")


def machine(found: dict[str, Any]) -> str:
    torch = found["torch"]
    build = f"CUDA {torch['cuda']}" if torch["cuda"] else "no CUDA"
    lines = [
        f"steadydet {found['steadydet']}, Python {found['python']}, "
        f"torch {torch['version']} ({build})",
        f"{found['system']}, {plural(found['cores'], 'core')}",
        *(f"{_capital(limit['name'])}: {_free(limit)}" for limit in found["ram_limits"]),
        f"Default RAM budget: {format_bytes(found['default_ram_bytes'])}",
    ]
    for gpu in found["gpus"]:
        lines.append(f"GPU {gpu['index']}, {gpu['name']}: {_free(gpu)}")
        for user in gpu["users"]:
            size = f": {format_bytes(user['bytes'])}" if user["bytes"] else ""
            lines.append(f"  used by {user['name']} (pid {user['pid']}){size}")
    if not found["gpus"]:
        lines.append("Apple GPU (MPS)" if found["mps"] else "No NVIDIA GPU or driver was found.")
    lines += [f"Problem: {problem}" for problem in found["problems"]] or ["No problems found."]
    return text.printable("\n".join(lines))


def _free(memory: dict[str, Any]) -> str:
    return f"{format_bytes(memory['free_bytes'])} left of {format_bytes(memory['total_bytes'])}"


def _capital(words: str) -> str:
    return words[:1].upper() + words[1:]
