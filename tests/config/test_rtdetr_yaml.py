import re

import pytest
import yaml
from notes import Notes
from rtdetr_projects import project

import steadydet
from steadydet import InputError
from steadydet.config.rtdetr.classes import report_class_count
from steadydet.config.schema import DetrConfig
from steadydet.core.classes import Category


@pytest.fixture
def config(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return project(tmp_path, shapes)


def with_lines(config, lines):
    config.write_text(config.read_text() + lines, encoding="utf-8")
    return steadydet.translate(config)


def merged(file):
    def merge(base, change):
        if not (isinstance(base, dict) and isinstance(change, dict)):
            return change
        return base | {key: merge(base.get(key), value) for key, value in change.items()}

    body, base = yaml.safe_load(file.read_bytes()), {}
    for name in body.get("__include__", []):
        base = merge(base, merged(file.parent / name))
    return merge(base, body)


def leaves(value, path=""):
    members = value if isinstance(value, list) else [value]
    for member in members or [None]:
        if isinstance(member, dict) and member:
            for key, inner in member.items():
                yield from leaves(inner, f"{path}.{key}")
        else:
            yield path[1:]


def test_every_stock_config_translates_with_a_status_for_every_key(real_data):
    files = sorted(real_data("rtdetr_configs").glob("*/configs/rtdetr*/*.yml"))
    refused = []
    for file in files:
        result = steadydet.translate(file, data=file.parent)
        paths = {re.sub(r"\[\d+]", "", field["path"]) for field in result["fields"]}
        assert paths == set(leaves(merged(file)))
        if result["problems"]:
            assert re.search("transformers' RT-DETR has no .* --model", result["problems"][0])
            refused.append(file.stem.split("_")[1])
            stand_in = result["problems"][0].rpartition(" ")[2].rstrip(".")
            assert not steadydet.translate(file, data=file.parent, model=stand_in)["problems"]
        else:
            assert "unsupported" not in {field["status"] for field in result["fields"]}
    assert (len(files), refused) == (28, ["dla34", "regnet"])


def test_the_stock_recipes_have_their_published_values(real_data):
    v1, v2 = (
        real_data("rtdetr_configs") / f"{n}_pytorch/configs/{n}" for n in ("rtdetr", "rtdetrv2")
    )
    settings = steadydet.translate(v1 / "rtdetr_r18vd_6x_coco.yml")["config"]
    assert (settings["model"], settings["batch"], settings["epochs"], settings["eval_every"]) == (
        "rtdetr-r18",
        4,
        72,
        "epoch",
    )
    assert [round(640 * s) for s in settings["augment"]["batch_scales"]][::4] == [
        480,
        608,
        672,
        800,
    ]
    assert [g["lr_factor"] for g in settings["optimizer"]["groups"]] == pytest.approx([0.1, 0.1, 1])
    assert (settings["detr"]["backbone_norm"], settings["detr"]["decoder_layers"]) == ("live", 3)
    assert (settings["augment"]["stop_epoch"], settings["schedule"]["warmup_steps"]) == (None, 0)
    settings = steadydet.translate(v2 / "rtdetrv2_r18vd_120e_coco.yml")["config"]
    assert (
        settings["batch"],
        settings["augment"]["stop_epoch"],
        settings["augment"]["batch_scales"],
    ) == (
        16,
        117,
        [],
    )
    settings = steadydet.translate(v2 / "rtdetrv2_r50vd_m_dsp_3x_coco.yml")["config"]
    assert (settings["detr"]["eval_layer"], settings["detr"]["sampling"]) == (2, "discrete")
    assert settings["weights"].startswith("https://")


def test_includes_then_the_file_then_updates_then_options(config):
    updates = ["PResNet.depth=34", "optimizer.params=~", "epoches=3", "optimizer.lr=2e-4"]
    settings = steadydet.translate(config)["config"]
    assert (settings["model"], settings["optimizer"]["lr"], settings["epochs"]) == (
        "rtdetrv2-r18",
        1e-4,
        72,
    )
    settings = steadydet.translate(config, update=updates, epochs=5)["config"]
    assert (settings["model"], settings["optimizer"]["lr"], settings["epochs"]) == (
        "rtdetrv2-r34",
        2e-4,
        5,
    )
    assert settings["optimizer"]["groups"] == []


def test_a_batch_for_each_gpu_is_multiplied_by_the_ranks(config, monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "3", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    result = with_lines(config, "train_dataloader: {total_batch_size: ~, batch_size: 4}")
    assert result["config"]["batch"] == 12


def test_paths_are_found_from_another_folder_and_from_another_machine(
    config, tmp_path, monkeypatch
):
    monkeypatch.chdir(config.parent / "include")
    stale = (
        r"{ann_file: 'D:\x\dataset\train\_annotations.coco.json', img_folder: D:\x\dataset\train}"
    )
    result = with_lines(config, f"train_dataloader: {{dataset: {stale}}}")
    settings = result["config"]
    assert not result["problems"]
    assert settings["images"] == str(tmp_path / "dataset" / "train")
    assert settings["val_images"] == str(tmp_path / "dataset" / "valid")


@pytest.mark.parametrize("path", [r"C:\Users\me\a.json", r"D:\data\a.json", r"D:\new\train"])
def test_a_windows_path_in_double_quotes_gets_the_fix(config, path):
    with pytest.raises(InputError, match=r"mine.yml, line 4.*single quotes"):
        with_lines(config, f'tuning: "{path}"')


@pytest.mark.parametrize("space", ["\t", "\xa0"])
def test_a_space_that_is_typed_in_double_quotes_is_no_escape(config, space):
    assert with_lines(config, f'note: "a{space}b"')["fields"][-1]["path"] == "note"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(config, encoding):
    expected = steadydet.translate(config)
    config.write_bytes(config.read_text().replace("\n", "\r\n").encode(encoding))
    assert steadydet.translate(config) == expected


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("__include__: [mine.yml]", "includes itself"),
        ("__include__: [nowhere.yml]", "line 4: the included file 'nowhere.yml' does not exist"),
        ("a: &a [*a]", "over 10,000 values"),
        pytest.param("a: " + "[" * 500_000, "nested over 64 deep", id="brackets"),
        ("epoches: many", "mine.yml, line 4: epoches must be a whole number"),
        ("epoches: 0", "line 4: epoches gives epochs = 0"),
        ("optimizer: AdamW", "optimizer must be a mapping of keys"),
        ("optimizer: {params: [{params: '('}]}", "not a regular expression"),
        ("a: !thing {}", "the tag !thing is unknown"),
    ],
)
def test_mistakes_name_their_place(config, lines, cause):
    with pytest.raises(InputError, match=cause):
        with_lines(config, lines)


def test_includes_have_a_depth_limit(config):
    for depth in range(40):
        (config.parent / f"{depth}.yml").write_text(f"__include__: [{depth + 1}.yml]")
    with pytest.raises(InputError, match="limit of 32 levels"):
        steadydet.translate(config.parent / "0.yml")


def test_what_would_build_another_network_stops_the_run_and_an_unknown_key_is_reported(config):
    result = with_lines(config, "HybridEncoder: {act: relu, colour: red}")
    assert "line 4: act can only be silu" in result["problems"][0]
    statuses = {field["path"]: field["status"] for field in result["fields"]}
    assert statuses["HybridEncoder.act"] == statuses["HybridEncoder.colour"] == "unsupported"


def test_another_family_takes_the_recipe_without_the_architecture(config):
    settings = steadydet.translate(config, model="faster-rcnn-r18")["config"]
    assert not any(settings["detr"].values())
    assert (settings["augment"]["zoom_out"], settings["optimizer"]["groups"]) == (0.5, None)


@pytest.mark.parametrize(
    ("update", "status", "note"),
    [
        ("train_dataloader.batch_size=2", "unsupported", "total_batch_size, 7, is the batch"),
        ("eval_spatial_size=[320, 320]", "substituted", "Resize says 64 x 64"),
        ("eval_spatial_size=[64, 64]", "not-needed", "Resize determines this"),
    ],
)
def test_an_edit_that_another_key_overrules_is_reported(config, update, status, note):
    fields = steadydet.translate(config, update=[update])["fields"]
    (field,) = (entry for entry in fields if entry["path"] == update.partition("=")[0])
    assert (field["status"], field["note"][: len(note)]) == (status, note)


@pytest.mark.parametrize(("ids", "lines"), [((1, 2, 3), 0), ((0, 1, 2), 1)])
def test_a_class_count_agrees_if_cocos_table_maps_it_to_the_datas_ids(ids, lines):
    said, classes = Notes(), [Category(number, f"mine{number}") for number in ids]
    report_class_count(DetrConfig(num_classes=3, class_ids="coco"), classes, "a", said)
    assert len(said) == lines
