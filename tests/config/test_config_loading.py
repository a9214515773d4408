from pathlib import Path

import pytest

from steadydet import InputError
from steadydet.config.dotted import flatten, parse_assignments
from steadydet.config.load import load_config, save_config


@pytest.fixture
def load(tmp_path):
    def load(text, *assignments, encoding="utf-8"):
        (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "c.yaml", parse_assignments(assignments))

    return load


def test_options_beat_the_file_which_beats_defaults(load):
    config = load("data: d\nbatch: 8\noptimizer: {name: sgd, lr: 1}", "optimizer.lr=1e-4")
    assert (config.batch, config.seed) == (8, 0)
    assert (config.optimizer.name, config.optimizer.lr) == ("sgd", 1e-4)


def test_a_length_option_replaces_the_files_length(load):
    config = load("data: d\nepochs: 3", "steps=10")
    assert (config.steps, config.epochs) == (10, None)
    assert load("data: d\nepochs: 3", "steps=null").epochs == 3


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("size", "300", (300, 300)),
        ("size", "300, 400", (300, 400)),
        ("size", "[300, 400]", (300, 400)),
        ("ram", "1.5G", 3 << 29),
        ("seed", "010", 10),
        ("steps", "10_000", 10_000),
        ("steps", "null", None),
        ("optimizer.lr", "1e-4", 1e-4),
        ("eval_every", "epoch", "epoch"),
        ("eval_every", "50", 50),
        ("crowds_are_objects", "yes", True),
        ("crowds_are_objects", "False", False),
        ("weights", "none", "none"),
        ("device", "0", "0"),
        ("schedule.milestones", "0.5,0.8", (0.5, 0.8)),
        ("schedule.milestones", "[]", ()),
    ],
)
def test_a_value_means_the_same_in_a_file_and_after_set(load, key, text, value):
    for config in (load(f"data: d\n{key}: {text}"), load("data: d", f"{key}={text}")):
        assert dict(flatten(config.model_dump()))[key] == value


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_windows(load, encoding):
    text = "data: 'é\\b'\r\noptimizer:\r\naugment: {}\r\n"
    assert str(load(text, encoding=encoding).data).endswith("é\\b")


def test_anchors_and_merges(load):
    config = load("data: d\nbatch: &n 8\nsteps: *n\noptimizer: {<<: {name: sgd, lr: 1}, lr: 2}")
    assert (config.steps, config.optimizer.name, config.optimizer.lr) == (8, "sgd", 2)


def test_paths_start_at_the_file_but_options_do_not(load, tmp_path):
    config = load("data: 2024\nout: 2024-01-02\nimages: ~/i\nremap: /old=new", "val=v")
    assert (config.data, config.out) == (tmp_path / "2024", tmp_path / "2024-01-02")
    assert (config.images, config.val) == (Path.home() / "i", Path("v"))
    assert config.remap == (f"/old={tmp_path / 'new'}",)
    assert load("data: d", "remap=a=b").remap == ("a=b",)
    assert load("data: ~no-such-user/d").data.name == "d"


def test_weights_are_a_path_only_where_one_is_meant(load, tmp_path):
    (tmp_path / "coco").mkdir()
    (tmp_path / "w.pt").touch()
    found = [load(f"data: coco\nweights: {name}").weights for name in ("coco", "a/b", "w.pt")]
    assert found == ["coco", "a/b", str(tmp_path / "w.pt")]


def test_a_saved_config_means_the_same_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"data": "é", "remap": ["/old=new"], "ram": "1G", "optimizer": {"lr": 1e-7}}
    config = load_config(None, settings | {"size": 64, "eval_every": "epoch", "weights": "no"})
    Path("run").mkdir()
    save_config(config, Path("run/c.yaml"))
    absolute = {"data": Path.cwd() / "é", "remap": (f"/old={Path.cwd() / 'new'}",)}
    absolute["out"] = Path("run")
    assert load_config(Path("run/c.yaml"), {}) == config.model_copy(update=absolute)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bacth: 2", "unknown setting 'bacth'. Did you mean batch"),
        ("lr: 2", "Did you mean optimizer.lr"),
        ("nonsense: {}", "unknown setting 'nonsense'"),
        ("batch: 0", "batch = '0': should be greater than or equal to 1"),
        ("batch: yes", "batch = 'yes': should be a valid integer"),
        ("steps: 1:30", "steps = '1:30': should be a valid integer"),
        ("augment: {flip: true}", "augment.flip = 'true': should be a valid number"),
        ("optimizer: {lr: .nan}", "optimizer.lr = "),
        ("optimizer: {lr: inf}", "finite"),
        ("optimizer: {name: lion}", "'sgd' or 'rmsprop'"),
        ("size: [400, 300]", "the smaller number comes first"),
        ("ram: lots", "write it like 800M"),
        ("batch: 1\nbatch: 2", "line 3, column 1: .*'batch' is set twice"),
        ("optimizer.lr: 1\noptimizer: {lr: 2}", "'optimizer.lr' is set twice"),
        ("optimizer:\n\tlr: 1", "line 3, column 1: broken YAML .* use spaces.$"),
        ('out: "C:\\Users"', "line 2.*single quotes"),
        ('out: "C:\\train\\new"', "out = .*single quotes"),
        ("out: ''", "out = '': this is not a path"),
        ("out: !!python/name:os.getcwd", "out = '': this is not a path"),
        ("out: !include other.yaml", "line 2.*!include"),
        ("out: !!map [a]", "line 2.*broken YAML"),
        ("batch: !!bool x", "batch = 'x'"),
        ("version: 2", "format version 2. Upgrade"),
        ("size: &a [*a]", "over 10,000 values"),
        ("size: " + "[" * 70, "nested over 64 deep"),
        (f"a: &a {'[' * 40}{']' * 40}\nb: {'[' * 40}*a{']' * 40}", "nested over 64 deep"),
        ("optimizer:\n\xa0\xa0lr: 1", "line 3: .* no-break space"),
        ("batch:\xa04\nsteps: 1", "line 2: .* no-break space"),
        ("batch: [1", r"broken YAML .*\)\. Correct that place\.$"),
        ("out: \0", "not UTF-8 YAML"),
    ],
)
def test_errors_name_the_file_and_the_setting(load, text, message):
    with pytest.raises(InputError, match=rf"c\.yaml.*{message}"):
        load(f"data: d\n{text}")


@pytest.mark.parametrize(
    ("text", "assignments", "message"),
    [
        ("", [], "^No data was given. Name it with --data"),
        ("- a", [], "one `key: value` a line"),
        ("data: d", ["batch"], "^--set batch: write it as key=value"),
        ("data: d\nbatch: 2", ["batch=x"], "^batch = 'x'"),
        ("data: d", ["steps=1", "epochs=1"], "--steps or --epochs, not both"),
    ],
)
def test_other_errors(load, text, assignments, message):
    with pytest.raises(InputError, match=message):
        load(text, *assignments)


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(InputError, match=r"c\.yaml: cannot read it.*Check the path"):
        load_config(tmp_path / "c.yaml", {})
    with pytest.raises(InputError, match="A data set goes after --data"):
        load_config(tmp_path, {})


@pytest.mark.parametrize("value", [None, [], [[1]], {}, "", "x", -1, 1e400, 10**400])
def test_any_value_is_taken_or_refused_by_name(value):
    for key, _ in flatten(load_config(None, {"data": "d"}).model_dump()):
        try:
            config = load_config(None, {"data": "d", key: value})
        except InputError as error:
            assert key in str(error)
        else:
            assert key in dict(flatten(config.model_dump()))
