"""Runs a command on one revision after another. Each result is saved at once, so that a search can be resumed."""

import asyncio
import hashlib
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import msgspec
from msgspec import Struct

from alh.errors import UsageError
from alh.experiments.bisect.revisions import Span, commit_span, git, release_span
from alh.experiments.bisect.search import Bisection, Mark, Tried, conclude, next_revision
from alh.files.whole_file import whole_file
from alh.launch.command import PYTHON_MODULE
from alh.run.folder import new_run_folder
from alh.run.tasks import interruptible, restoring_signals
from alh.store.run import claim_folder

STATE_NAME = "bisect.json"
_MARKS = {0: Mark.GOOD, 1: Mark.BAD}
_GRACE_S = 60.0


@dataclass(frozen=True, kw_only=True)
class BisectOptions:
    good: str
    bad: str
    command: tuple[str, ...]
    releases: str | None = None
    repository: Path | None = None
    setup: str | None = None  # a shell's command, run before each trial
    timeout_s: float | None = None
    out: Path = field(default_factory=new_run_folder)

    def __post_init__(self) -> None:
        if not self.command:
            raise UsageError("give the test after --, like: -- alh fuzz --vllm '.venv-vllm/{rev}'")
        if self.releases is not None and self.repository:
            raise UsageError("give --releases or --repo, not both")


class _State(Struct):
    test: str  # a digest, since a command may hold a secret
    span: Span
    trials: list[Tried] = []


def bisect(options: BisectOptions, say: Callable[[str], None] = lambda _: None) -> Bisection:
    repository = None if options.releases is not None else (options.repository or Path()).absolute()
    if repository:
        span = commit_span(options.good, options.bad, repository)
    else:
        span = release_span(options.good, options.bad, options.releases or "")
    with claim_folder(options.out), restoring_signals():
        state = _restored(options, span)
        say(f"bisecting {len(span.revisions):,} revisions in {options.out}; the same --out resumes it")
        asyncio.run(_search(options, state, repository, say))
    return conclude(span, state.trials)


def _restored(options: BisectOptions, span: Span) -> _State:
    path = options.out / STATE_NAME
    state = _State(hashlib.sha256(repr((options.command, options.setup)).encode()).hexdigest(), span)
    if not path.exists():
        if any(options.out.iterdir()):
            raise UsageError(f"{options.out} is not empty; choose another --out")
        return state
    try:
        earlier = msgspec.json.decode(path.read_bytes(), type=_State)
    except msgspec.DecodeError as error:
        raise UsageError(f"cannot resume from {path}: {error}") from None
    if (earlier.test, earlier.span) != (state.test, span):
        raise UsageError(
            f"{options.out} holds a search with other revisions or another command; choose another --out"
        )
    # An end that could not be judged stopped the search, and may since have been mended.
    ends = span.revisions[0], span.revisions[-1]
    state.trials = [t for t in earlier.trials if not (t.mark is Mark.SKIPPED and t.revision in ends)]
    return state


async def _search(
    options: BisectOptions, state: _State, repository: Path | None, say: Callable[[str], None]
) -> None:
    with suppress(asyncio.CancelledError), interruptible():
        _save(state, options.out)
        while revision := next_revision(state.span, {trial.revision: trial.mark for trial in state.trials}):
            say(f"trying {revision}")
            state.trials.append(trial := await _try(revision, options, repository))
            _save(state, options.out)
            say(f"{revision} is {trial.mark}: {trial.reason}")


def _save(state: _State, folder: Path) -> None:
    with whole_file(folder / STATE_NAME) as stream:
        stream.write(msgspec.json.format(msgspec.json.encode(state)))


async def _try(revision: str, options: BisectOptions, repository: Path | None) -> Tried:
    out = options.out.absolute()
    # Numbered past any trial that was interrupted, whose folder a command would refuse.
    (folder := out / f"{len(list(out.glob('[0-9]*-*'))) + 1}-{revision[:16]}").mkdir()
    checkout = repository and _check_out(repository, revision, out / "checkout")
    names = {"rev": revision, "out": str(folder / "run")}

    def fill(word: str) -> str:
        for name, value in names.items():
            word = word.replace(f"{{{name}}}", value)  # not str.format: arguments are often JSON
        return word

    argv = [*PYTHON_MODULE] * (options.command[0] == "alh") + [fill(word) for word in options.command]
    with (path := folder / "output.log").open("wb") as log:
        trial = _Trial(revision, checkout, log, options.timeout_s)
        if options.setup and (status := await trial.run(["sh", "-c", fill(options.setup)])) != 0:
            mark, reason = Mark.SKIPPED, f"the setup {_ending(status)}"
        else:
            status = await trial.run(argv)
            mark = _MARKS.get(status, Mark.SKIPPED) if status is not None else Mark.SKIPPED
            reason = f"the command {_ending(status)}"
    return Tried(revision=revision, mark=mark, reason=reason, log=str(path))


def _ending(status: int | None) -> str:
    return "timed out" if status is None else f"exited with status {status}"


def _check_out(repository: Path, commit: str, checkout: Path) -> Path:
    """In a clone, so that the user's own tree is never touched. Builds that git ignores stay for the next commit."""
    if not checkout.exists():
        source = git(repository, "rev-parse", "--path-format=absolute", "--git-common-dir")
        git(repository, "clone", "--quiet", "--shared", "--no-checkout", source, str(checkout))
    git(checkout, "checkout", "--quiet", "--force", "--detach", commit)
    git(checkout, "clean", "--quiet", "--force", "-d")
    return checkout


@dataclass(frozen=True)
class _Trial:
    revision: str
    checkout: Path | None
    log: IO[bytes]
    timeout_s: float | None

    async def run(self, argv: Sequence[str]) -> int | None:
        """The exit status, or None if it timed out."""
        try:
            # In a session of its own, or a command that Ctrl-C cut short would give a verdict.
            process = await asyncio.create_subprocess_exec(
                *argv,
                cwd=self.checkout,
                env=os.environ | {"ALH_REVISION": self.revision},
                stdin=asyncio.subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                start_new_session=True,
            )
        except OSError as error:
            self.log.write(f"{error}\n".encode())
            return 127  # as a shell says it
        try:
            return await asyncio.wait_for(process.wait(), self.timeout_s)
        except TimeoutError:
            return None
        finally:
            for number in (signal.SIGTERM, signal.SIGKILL):
                with suppress(ProcessLookupError, TimeoutError):
                    os.killpg(process.pid, number)
                    await asyncio.wait_for(process.wait(), _GRACE_S)
