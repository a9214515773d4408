"""A run that began on a folder's records stays with them, whatever else the folder holds."""

import pytest
from label_files import tree, voc
from tf_records import features, write_records

from steadydet.config.load import load_config, save_config
from steadydet.config.options import EvalOptions
from steadydet.data.finding.choice import find_layout
from steadydet.data.options import DataOptions
from steadydet.formats.table import format_of
from steadydet.inference.eval_request import read_request
from steadydet.report.events import Events
from steadydet.run_folder.folder import Record, RunFolder
from steadydet.runtime.ranks import Ranks
from steadydet.training.assignment import read_assignment
from steadydet.training.resuming import fixed_settings


def records(file):
    return write_records(file, [features(image={"filename": f"{n}.jpg"}) for n in range(5)])


def add_xml(folder):
    for n in range(3):
        tree(folder, {f"xml/{n}.xml": voc(name=f"{n}.jpg"), f"xml/{n}.jpg": None})


def assigned(config, record=None):
    with Events(quiet=True) as events:
        return read_assignment(config, record, Ranks(), events)


def stored(config, run):
    begun = assigned(config)
    record = Record(
        requested=begun.requested,
        resolved=fixed_settings(begun.config),
        data_digests=begun.data_digests(),
        held_out=config.val is None,
        kept=[1],
    )
    run.mkdir()
    save_config(begun.config, run / "config.yaml")
    RunFolder(run).commit(record)
    return record


@pytest.mark.parametrize("role", ["data", "val"])
@pytest.mark.parametrize("began_on", ["tfrecord", "voc"])
def test_resuming_and_eval_read_what_the_run_began_on(tmp_path, role, began_on):
    folder, run = tmp_path / "project", tmp_path / "run"
    records(folder / "data/test.record")
    if began_on == "voc":
        add_xml(folder)
    other = write_records(tmp_path / "train.record", [features()])
    config = load_config(None, {"model": "faster-rcnn-r18", "data": other} | {role: folder})
    record = stored(config, run)
    add_xml(folder)
    assert format_of(find_layout(folder).training_file()).name == "voc"
    assert assigned(config, record).data_digests() == record.data_digests
    for data in (None, folder):
        split = read_request(str(run), data, DataOptions(), EvalOptions()).split
        assert (format_of(split.source).name, split.store.digest) == (
            began_on,
            record.data_digests["val"],
        )
