"""The links, anchors, paths, imports, make targets and `alh` commands in the README and docs/ are real."""

import re
import shlex
from importlib import import_module
from urllib.parse import urlsplit

import pytest
import typer.main
from typer.testing import CliRunner

from alh.cli import commands
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^```.*?\n(.*?)^```", re.DOTALL | re.MULTILINE)
ALH = typer.main.get_command(commands())
OTHER_PROGRAMS_FLAGS = {
    "--adapter",
    "--enable-cache-report",
    "--enable-lora",
    "--enable-metrics",
    "--disable-hybrid-kv-cache-manager",
    "--enable-prompt-tokens-details",
    "--init",
    "--metrics",
    "--no-async-scheduling",
    "--per-request-spec-decode-metrics",
    "--rm",
    "--save-detailed",
    "--save-result",
    "--scheduler-cls",
    "--speculative-config",
    "--stepwise",
    "--stream-interval",
    "--target-steps",
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCED.sub("", page.read_text())


def code(page):
    """Each line of a fenced block, and each span between backticks."""
    for block in FENCED.findall(page.read_text()):
        yield from block.replace("\\\n", " ").splitlines()
    yield from re.findall(r"`([^`]+)`", prose(page))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    url = urlsplit(link)
    if url.scheme:
        return True
    target = page.parent / url.path if url.path else page
    return target.exists() and (not url.fragment or url.fragment in anchors(target))


def flags(command):
    return {"--help", *(flag for option in command.params for flag in (*option.opts, *option.secondary_opts))}


def all_flags(command):
    return flags(command).union(*map(all_flags, getattr(command, "commands", {}).values()))


def unknown_words(arguments):
    words, command = shlex.split(arguments, comments=True), ALH
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        if (name := words.pop(0)) not in command.commands:
            return [name]
        command = command.commands[name]
    own = words[: words.index("--")] if "--" in words else words
    named = [word.strip("[]").partition("=")[0] for word in own]
    return [word for word in named if word.startswith("-") and word not in flags(command)]


@each_page
def test_links_and_anchors_resolve(page):
    links = re.findall(r"\]\(([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []


@each_page
def test_commands_take_the_flags_that_they_are_shown_with(page):
    shown = [found[1] for line in code(page) if (found := re.match(r"[$ ]*alh (.*)", line))]
    assert {line: words for line in shown if (words := unknown_words(line))} == {}


@each_page
def test_flags_that_stand_alone_exist(page):
    named = {flag for line in code(page) if line.startswith("--") for flag in re.findall(r"--\w[\w-]*", line)}
    assert named - all_flags(ALH) - OTHER_PROGRAMS_FLAGS == set()


@each_page
def test_make_targets_exist(page):
    named = {found[1] for line in code(page) if (found := re.match(r"make ([\w-]+)", line))}
    assert named <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


@each_page
def test_source_files_that_are_named_exist(page):
    named = [line for line in code(page) if re.fullmatch(r"(alh|benchmarks|scripts|tests)/[\w./]+", line)]
    assert [path for path in named if not (ROOT / path).exists()] == []


@each_page
def test_examples_import_names_that_exist(page):
    for line in code(page):
        if found := re.fullmatch(r"from (alh\.[\w.]+) import (.+)", line):
            assert set(found[2].split(", ")) <= set(dir(import_module(found[1])))


@pytest.mark.parametrize("name", ALH.commands)
def test_help_shows_every_flag_whole_in_80_columns(name):
    shown = CliRunner().invoke(commands(), [name, "--help"], env={"COLUMNS": "80"}).output
    plain = re.sub(r"\x1b\[[\d;]*m", "", shown)  # on GitHub, typer forces colour
    assert [flag for flag in flags(ALH.commands[name]) if flag[0] == "-" and flag not in plain] == []


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert [page.name for page in others if f"(docs/{page.name})" not in readme.read_text()] == []


def test_mistakes_are_noticed():
    readme = PAGES[0]
    assert not leads_somewhere(readme, "docs/nowhere.md")
    assert not leads_somewhere(readme, "docs/soak.md#nowhere")
    assert unknown_words("sok --hours 1") == ["sok"]
    assert unknown_words("probe --hours 1 -- --anything  # --else") == ["--hours"]
