"""What the manual names exists: commands, options, settings, pages, scripts and messages."""

import ast
import functools
import re

import pytest
import typer
from manual import PAGES, ROOT, our_arguments, prose, snippets, spans, text

import steadydet
import steadydet.metrics
from steadydet.cli import rtdetr_flags, tfod_flags
from steadydet.cli.main import app
from steadydet.config.dotted import parse_assignments, validate
from steadydet.config.options import EvalOptions
from steadydet.config.schema import Config
from steadydet.core.reporter import SILENT
from steadydet.families.names import parse_name

PROGRAM = typer.main.get_command(app)
NOT_OUR_OPTIONS = {"--a", "--flag", "--noflag"}  # They show absl's spellings.
NOT_OUR_OPTIONS |= {"--shapes", "--stronglyTyped"}  # They are trtexec's.
OF_OTHER_SCRIPTS = {"docs/benchmarks.md", "docs/contributing.md", "docs/gpu.md"}
# Parsing these opens the reader's config, so they are left to test_manual_runs.py, which has one.
READS_A_CONFIG = re.compile(r"config_path=.* --checkpoint_dir=|-c .* --test-only")
each_page = pytest.mark.parametrize("page", PAGES)


def rewritten(arguments):
    return tfod_flags.rewrite(rtdetr_flags.rewrite(arguments, SILENT), SILENT)


def check_setting(assignment, schema=Config):
    """The key must exist. The value may be a placeholder."""
    if assignment.lower() != "key=value":
        try:
            validate(schema, parse_assignments([assignment]))
        except steadydet.InputError as error:
            if re.search("unknown setting|is a setting of `train`", str(error)):
                raise


def parse(arguments, *, whole):
    """Parse as the command line does. Unless the command is `whole`, arguments may be missing."""
    verb, *rest = rewritten([word for word in arguments if word != "..."])
    if verb in ("VERB", "--help", "--version"):
        return
    command = PROGRAM.commands[verb]
    try:
        given = command.make_context(verb, rest).params
    except typer.Exit:  # It asked for help.
        return
    except typer.TyperException as error:
        if whole or not error.format_message().startswith("Missing "):
            raise
        return
    for assignment in given.get("set") or ():
        check_setting(assignment, Config if verb in ("train", "plan", "config") else EvalOptions)
    if verb in ("train", "plan", "check") and given["model"] not in (None, "NAME"):
        parse_name(given["model"])


@each_page
def test_the_command_line_takes_every_command(page):
    fenced = [code for language, code in snippets(page) if language == "shell"]
    for line in fenced + spans(prose(page)):
        if line in fenced and READS_A_CONFIG.search(line):
            continue
        if arguments := our_arguments(line):
            print(line)
            parse(arguments, whole=line in fenced)


@pytest.mark.parametrize(
    "line",
    [
        "tran",
        "train --bach 2",
        "train --set optimiser.lr=1",
        "eval r --set seed=1",
        "score labels",
    ],
)
def test_a_wrong_command_would_be_noticed(line):
    with pytest.raises((KeyError, typer.TyperException, steadydet.InputError)):
        parse(line.split(), whole=True)


@pytest.mark.parametrize("page", sorted(set(PAGES) - OF_OTHER_SCRIPTS))
def test_options_and_settings_that_stand_alone_exist(page):
    known = {"--help", "--version", *NOT_OUR_OPTIONS}
    for command in PROGRAM.commands.values():
        known |= {
            name for option in command.params for name in (*option.opts, *option.secondary_opts)
        }
    for span in spans(prose(page)):
        if (match := re.match(r"--[\w-]+", span)) and match[0] not in known:
            assert match[0] not in rewritten(["plan", match[0], "1"]), "no script has this flag"
        for assignment in re.findall(r"--set (\S+=\S+)", span):
            check_setting(assignment)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]+)#?([^)]*)\)", prose(page))


def test_the_readmes_links_resolve():
    """The site's build checks every other page's."""
    for path, anchor in links("README.md"):
        assert (ROOT / path).exists() and (not anchor or anchor in anchors(path)), (path, anchor)


def test_the_contents_and_the_navigation_list_every_page_in_one_order():
    navigation = re.findall(r'"([\w-]+\.md)"', text("zensical.toml"))
    assert navigation == ["index.md", *(path for path, _ in links("docs/index.md"))]
    assert sorted(f"docs/{page}" for page in navigation) == PAGES[1:]


def test_the_api_reference_has_exactly_the_public_names():
    public = [
        f"{package.__name__}.{name}"
        for package in (steadydet, steadydet.metrics)
        for name in package.__all__
    ]
    assert sorted(re.findall(r"^::: (\S+)", text("docs/api.md"), re.MULTILINE)) == sorted(public)


@each_page
def test_named_files_exist(page):
    files = re.findall(r"\b(?:benchmarks|tests)/[\w/]+\.py", text(page))
    assert [file for file in files if not (ROOT / file).exists()] == []


@functools.cache
def source_texts():
    """Every string in the source, with `...` for what is filled in."""
    texts = []
    for file in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.JoinedStr):
                parts = (
                    part.value if isinstance(part, ast.Constant) else "..." for part in node.values
                )
                texts.append("".join(parts))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                texts.append(node.value)
    return "\n".join(texts)


def test_troubleshooting_quotes_messages_that_the_source_has():
    section = (
        prose("docs/troubleshooting.md").split("## Messages from steadydet")[1].split("\n## ")[0]
    )
    first_cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    quotes = [quote for cell in first_cells for quote in spans(cell)]
    assert len(quotes) > 20
    assert [quote for quote in quotes if quote not in source_texts()] == []


def test_pages_that_messages_point_to_exist():
    named = set(re.findall(r"docs/[\w-]+\.md", source_texts()))
    assert named and named <= set(PAGES)
