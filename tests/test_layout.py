"""Rules for the source tree that import-linter cannot express."""

import pkgutil
from collections import Counter
from pathlib import Path

import steadydet

MOST_FILES_IN_A_FOLDER = 20


def test_no_top_level_module_has_a_public_name():
    """Importing such a module would replace the function of that name."""
    modules = {module.name for module in pkgutil.iter_modules(steadydet.__path__)}
    assert "api" in modules
    assert modules & set(steadydet.__all__) == set()


def test_no_folder_has_too_many_source_files():
    counts = Counter(file.parent for file in Path(steadydet.__file__).parent.rglob("*.py"))
    assert [folder for folder, count in counts.items() if count > MOST_FILES_IN_A_FOLDER] == []
