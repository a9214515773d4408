"""Each command's result as text for people."""

from collections import Counter
from pathlib import Path
from typing import Any

from steadydet.core.errors import plural
from steadydet.core.sizes import format_bytes
from steadydet.report import data_text, text

_CLASSES_SHOWN = 30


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
            rows.append([f"{text.IOU_LABELS[kind]} {name}", *sides, *gap, p_value])
    kind, _, name = result["metric"].partition(".")
    basis = f"{text.IOU_LABELS[kind]} {name}, on {plural(result['images'], 'image')}"
    verdict = f"Neither is clearly better in {basis}: other images could reverse the order."
    if result["better"]:
        verdict = f"{result['better'].upper()} is better in {basis}."
    return f"A: {result['a']}\nB: {result['b']}\n\n{text.table(rows)}\n\n{verdict}"


_BY_WEIGHT = ("unsupported", "substituted", "translated", "kept", "not-needed")


def translation(result: dict[str, Any]) -> str:
    fields, config = result["fields"], result["config"]
    groups: dict[tuple[str, str], list[str]] = {}
    for field in sorted(fields, key=lambda field: _BY_WEIGHT.index(field["status"])):
        groups.setdefault((field["status"], field["note"]), []).append(field["path"])
    lines = []
    for (status, note), paths in groups.items():
        if len(paths) == 1:
            lines.append(f"{status:<12} {paths[0]}: {note}")
        else:
            lines += [
                f"{status:<12} {len(paths)} fields: {note}",
                *(" " * 15 + path for path in paths),
            ]
    from steadydet.config.dotted import flatten  # Imported late, to keep --help quick.

    counts = Counter(field["status"] for field in fields)
    lines += ["", ", ".join(f"{count} {status}" for status, count in counts.items())] * bool(fields)
    lines += ["", "The settings, except those that the model or the data will decide:"]
    lines += [f"  {key}: {value}" for key, value in flatten(config) if value not in (None, [])]
    opening = [*(f"Problem: {problem}" for problem in result["problems"]), *result["notes"]]
    return "\n".join([*opening, "", *lines]).strip()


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
        return "\n".join([*lines, f"The same command resumes from step {saved:,}."])
    best = f" (step {summary['best_step']:,}, scored above)" if summary["best_step"] else ""
    lines.append(f"The model{best}: {summary['run']}")
    if (page := Path(summary["run"], "report.html")).exists():
        lines.append(f"The report: {page}")
    if "pictures" in summary:
        lines.append(f"Pictures of its predictions: {summary['pictures']}")
    return "\n".join([text.scores(summary), "", *lines]).lstrip("\n")


def machine(result: dict[str, Any]) -> str:
    torch = result["torch"]
    build = f"CUDA {torch['cuda']}" if torch["cuda"] else "no CUDA"
    lines = [
        f"steadydet {result['steadydet']}, Python {result['python']}, "
        f"torch {torch['version']} ({build})",
        f"{result['system']}, {plural(result['cores'], 'core')}",
        *(f"{text.capitalised(limit['name'])}: {_free(limit)}" for limit in result["ram_limits"]),
        f"Default RAM budget: {format_bytes(result['default_ram_bytes'])}",
    ]
    for gpu in result["gpus"]:
        lines.append(f"GPU {gpu['index']}, {gpu['name']}: {_free(gpu)}")
        for user in gpu["users"]:
            size = f": {format_bytes(user['bytes'])}" if user["bytes"] else ""
            lines.append(f"  used by {user['name']} (pid {user['pid']}){size}")
    if not result["gpus"]:
        lines.append("Apple GPU (MPS)" if result["mps"] else "No NVIDIA GPU or driver was found.")
    lines += [f"Problem: {problem}" for problem in result["problems"]] or ["No problems found."]
    return "\n".join(lines)


def predictions(result: dict[str, Any]) -> str:
    classes, lines = result["per_class"], []
    if classes:
        rows = [[entry["name"], f"{entry['detections']:,}"] for entry in classes[:_CLASSES_SHOWN]]
        if rest := classes[_CLASSES_SHOWN:]:
            rows.append([f"{len(rest):,} more", f"{sum(entry['detections'] for entry in rest):,}"])
        lines += [text.table([["class", "objects"], *rows]), ""]
    kept = "each class's best threshold"
    if result["threshold"] != "best":
        kept = f"scores of {result['threshold']:g} or more"
    counts = {"image": result["images"] - result["frames"], "frame": result["frames"]}
    seen = " and ".join(plural(count, noun) for noun, count in counts.items() if count)
    lines.append(f"Found {plural(result['detections'], 'object')} in {seen}, at {kept}.")
    if not classes and result["threshold"]:
        lines.append(
            "A lower --threshold keeps less certain objects (`--threshold best` has the best F1), "
            "and --tile finds smaller ones."
        )
    if "data_set" in result:
        warning = "These labels are the model's own. Correct them before you train on them."
        return "\n".join([*lines, data_text.conversion(result["data_set"]), warning])
    if unreadable := result["unreadable_images"]:
        lines.append(f"images.json names {plural(unreadable, 'unreadable image')}.")
    lines += [f"Drawn: {Path(result['out'], video)}" for video in result["videos"]]
    kinds = "Pictures, COCO results" if result["pictures"] else "COCO results"
    return "\n".join([*lines, f"{kinds} and a CSV table: {result['out']}"])


def export(result: dict[str, Any]) -> str:
    trials = result["check"]
    agreeing, count = (sum(trial[key] for trial in trials) for key in ("agreeing", "detections"))
    replacing = ", in place of an earlier export" * result["replaced"]
    int8, preprocessing = result["int8"], result["preprocessing"]
    lines = [
        f"Wrote {result['file']} ({format_bytes(result['bytes'])}){replacing}: {result['model']}, "
        f"{plural(len(result['classes']), 'class')}, {result['precision']}.",
        f"In: {' and '.join(result['inputs'])} ({preprocessing['input']}).",
        f"Out: {', '.join(result['outputs'])}.",
        f"In {len(trials)} trials of different sizes{', before quantizing' * bool(int8)}, "
        f"onnxruntime gives {agreeing:,} of PyTorch's {count:,} detections, within "
        f"{max(trial['box_error'] for trial in trials):.2g} pixels and "
        f"{max(trial['score_error'] for trial in trials):.1g} in score.",
    ]
    lines += [
        f"On {plural(int8['scored_images'], 'image')}, {kind} AP is {after:.3f} in int8, and "
        f"{int8['pytorch_ap'][kind]:.3f} in PyTorch."
        for kind, after in (int8["file_ap"] if int8 else {}).items()
    ]
    if not preprocessing["in_graph"]:
        lines.append("Its operators are on TensorRT 10's list. You resize: see docs/deploying.md.")
    return "\n".join(lines)


def report(result: dict[str, Any]) -> str:
    lines = [f"{row['topic']}: {row['answer']}. {row['detail']}" for row in result["verdict"]]
    return "\n".join([*lines, "", f"The report: {result['report']}"])


def _free(memory: dict[str, Any]) -> str:
    return f"{format_bytes(memory['free_bytes'])} left of {format_bytes(memory['total_bytes'])}"
