"""Writes the requests of a run, or of another log, as a request log."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from alh.logs.export import write_log
from alh.model.batch import Requests
from alh.model.records import Role
from alh.run.inputs import open_input, refuse_overwriting


def export_log(
    source: Path, output: Path, all_roles: bool = False, columns: Sequence[str] = ()
) -> Counter[Role]:
    """Returns how many requests of each role the source holds, whether written or not."""
    refuse_overwriting(output, [source])
    batches = open_input(source, columns).batches()
    roles: Counter[Role] = Counter()

    def chosen() -> Iterator[Requests]:
        for batch in batches:
            for doubt in (event for event in batch.events if event.signal and event.message):
                logging.getLogger(__name__).warning("%s", doubt.message)
            roles.update(batch.requests.role)
            yield batch.requests if all_roles else batch.requests[batch.requests.has_role(Role.TRAFFIC)]

    write_log(output, chosen())
    return roles
