"""Writes the requests of a run, or of another log, as a request log."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from alh.logs.export import write_log
from alh.model.batch import Requests
from alh.model.records import Role
from alh.run.inputs import open_input, refuse_overwriting


def export_log(source: Path, output: Path, all_roles: bool = False) -> Counter[Role]:
    """Returns how many requests of each role the source holds, whether written or not."""
    refuse_overwriting(output, [source])
    batches = open_input(source).batches()
    roles: Counter[Role] = Counter()

    def chosen() -> Iterator[Requests]:
        for batch in batches:
            roles.update(batch.requests.role)
            yield batch.requests if all_roles else batch.requests[batch.requests.has_role(Role.TRAFFIC)]

    write_log(output, chosen())
    return roles
