import json
import random

import numpy as np
import pytest
from coco_files import annotation, coco, detection, image, write
from scoring_cases import arrays_of, close, naive_voc, pycocotools_scores, random_case

import steadydet
from steadydet.cli.main import run
from steadydet.metrics import Metric, bootstrap


def repeated(truth, found, weights):
    """The set that the weights stand for, written out."""
    ids = sorted(entry["id"] for entry in truth["images"])
    copies = list(enumerate(np.repeat(ids, weights).tolist()))

    def copied(entries, key):
        return [e | {key: new} for new, old in copies for e in entries if e[key] == old]

    lists = {"images": copied(truth["images"], "id")}
    lists["annotations"] = copied(truth["annotations"], "image_id")
    return truth | lists, copied(found, "image_id")


@pytest.mark.parametrize("protocol", ["coco", "voc", "voc07"])
@pytest.mark.parametrize("seed", [0, 8, 9])
def test_a_resampled_set_scores_as_if_it_were_written_out(protocol, seed, monkeypatch):
    monkeypatch.setattr(bootstrap, "_CELLS_AT_ONCE", 100)
    (truth, found), rng = random_case(seed), random.Random(seed)
    found = [entry | {"score": rng.random()} for entry in found]
    metric = Metric(protocol=protocol, box_format="xywh")
    for entry in truth["images"]:
        metric.update(entry["id"], *arrays_of(truth, found, entry["id"]))
    weights = bootstrap.draw_weights(6)[:4]
    figures = bootstrap.resampled(metric._tallies["bbox"], weights)
    for row, counts in enumerate(weights):
        drawn = repeated(truth, found, counts)
        if protocol == "coco":
            expected = pycocotools_scores(*drawn, "bbox", 100)[0]
        else:
            scores = [naive_voc(*drawn, label, protocol) for label in (0, 3, 7)]
            expected = dict.fromkeys(figures, np.mean([ap for ap in scores if ap >= 0]))
        assert {name: values[row] for name, values in figures.items()} == close(
            {name: expected[name] for name in figures}
        )


def finder(path, images, chance, seed):
    """Finds each image's one object with this chance, so that its AP is about that."""
    hits = np.flatnonzero(np.random.default_rng(seed).random(images) < chance).tolist()
    return write(path, [detection(image_id=n) for n in hits])


@pytest.fixture
def labels(tmp_path):
    objects = [annotation(id=n, image_id=n) for n in range(400)]
    return write(tmp_path / "labels.json", coco(objects, [image(n) for n in range(400)]))


def test_the_interval_is_the_binomial_one_where_ap_is_a_share(labels, tmp_path):
    result = steadydet.score(labels, finder(tmp_path / "a.json", 400, 0.5, 0), interval=True)
    share, (low, high) = result["metrics"]["bbox"]["AR100"], result["intervals"]["bbox"]["AP"]
    assert low < result["metrics"]["bbox"]["AP"] < high
    assert (high - low) / 2 == pytest.approx(1.96 * (share * (1 - share) / 400) ** 0.5, rel=0.12)


@pytest.mark.parametrize(
    ("b", "better", "verdict"),
    [
        ((0.5, 0), None, "Neither"),
        ((0.5, 2), None, "Neither"),
        ((0.54, 0), "b", "B is better"),  # Only a paired test can see a gap this small.
        ((0.2, 1), "a", "A is better"),
    ],
)
def test_compare_tells_a_real_gap_from_chance(labels, tmp_path, capsys, b, better, verdict):
    files = finder(tmp_path / "a.json", 400, 0.5, 0), finder(tmp_path / "b.json", 400, *b)
    command = ["compare", *map(str, files), "--data", str(labels)]
    assert run([*command, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    test = result["metrics"]["bbox"]["AP"]
    assert (result["better"], test["p_value"] < 0.05) == (better, bool(better))
    assert (test["interval"][0] <= 0 <= test["interval"][1]) == (not better)
    assert test["b"] == steadydet.score(labels, files[1])["metrics"]["bbox"]["AP"]
    assert run(command) == 0
    assert verdict in capsys.readouterr().out


def test_a_subsets_interval_allows_for_ap_being_high_on_few_objects():
    rng, whole, part = np.random.default_rng(0), Metric(), Metric()
    for number in range(3000):
        truth = {"boxes": [[0, 0, 9, 9]], "labels": [number % 40]}
        found = {"boxes": [[0, 0, 9, 9], [20, 20, 29, 29]], "labels": truth["labels"] * 2}
        found["scores"] = rng.random(2)
        for metric in (whole, part)[: 1 + (number < 600)]:
            metric.update(number, found, truth)
    goal, figures = whole.compute()["metrics"]["bbox"]["AP"], part.compute()["metrics"]["bbox"]
    plain, widened = (
        bootstrap.intervals(part._tallies["bbox"], figures, total)["AP"] for total in (None, 3000)
    )
    assert goal < plain[0]  # The spread alone does not reach the truth.
    assert widened[0] < plain[0] - (plain[0] - goal) / 2 and widened[1] == plain[1]


def test_a_gap_that_is_the_same_on_every_image_is_real(labels, tmp_path):
    files = [finder(tmp_path / f"{chance}.json", 400, chance, 0) for chance in (0, 1)]
    assert steadydet.compare(*files, labels)["better"] == "b"
