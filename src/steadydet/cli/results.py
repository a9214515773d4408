"""Each command's result as text for people."""

from collections import Counter
from pathlib import Path
from typing import Any

from steadydet.core.errors import plural
from steadydet.core.sizes import format_bytes
from steadydet.report import text

plan = text.plan


def scores(result: dict[str, Any]) -> str:
    ending = "" if result.get("estimate") else f"Scored {plural(result['images'], 'image')}."
    if "run_status" in result:
        status = result["run_status"].replace("_", " ")
        ending = f"This is step {result['step']:,}, the run's last; it ended as: {status}. {ending}"
    return f"{text.scores(result)}\n\n{ending}".rstrip()


def comparison(result: dict[str, Any]) -> str:
    rows = [["", "A", "B", "B - A", "95% interval", "p"]]
    for kind, tests in result["metrics"].items():
        for name, test in tests.items():
            low, high = test["interval"]
            p_value = f"{test['p_value']:.3f}" if test["p_value"] >= 0.001 else "< 0.001"
            sides = (text.figure(test[side]) for side in "ab")
            gap = f"{test['difference']:+.3f}", f"{low:+.3f} to {high:+.3f}"
            rows.append([f"{text.KINDS[kind]} {name}", *sides, *gap, p_value])
    kind, _, name = result["metric"].partition(".")
    basis = f"{text.KINDS[kind]} {name}, on {plural(result['images'], 'image')}"
    verdict = f"Neither is clearly better in {basis}: other images could turn the order."
    if result["better"]:
        verdict = f"{result['better'].upper()} is better in {basis}."
    legend = text.printable(f"A: {result['a']}\nB: {result['b']}")
    return f"{legend}\n\n{text.table(rows)}\n\n{verdict}"


def translation(result: dict[str, Any]) -> str:
    fields, config = result["fields"], result["config"]
    lines = [f"{own['status']:<12} {own['path']}: {own['note']}" for own in fields]
    counts = Counter(own["status"] for own in fields)
    lines += ["", ", ".join(f"{count} {status}" for status, count in counts.items())] * bool(fields)
    lines += ["", "The settings, less those that the model or the data will decide:"]
    for key, value in config.items():
        members = value.items() if isinstance(value, dict) else [("", value)]
        lines += [
            f"  {key}{'.' * bool(name)}{name}: {own}"
            for name, own in members
            if own not in (None, [])
        ]
    ending = [*result["notes"], *(f"Problem: {problem}" for problem in result["problems"])]
    return text.printable("\n".join(lines + [""] * bool(ending) + ending)).strip()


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
    if (page := Path(summary["run"], "report.html")).exists():
        lines.append(f"The report: {page}")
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
