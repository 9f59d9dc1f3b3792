from alh.model.batch import Requests
from alh.model.records import RequestRecord, Role


def test_records_come_back_whole_from_joined_columns():
    records = [
        RequestRecord(timestamp=1.5, error="HTTP 500"),
        RequestRecord(
            timestamp=2, role=Role.TWIN, text_crc=7, answer_correct=False, acceptance_histogram=(1, 2)
        ),
    ]
    assert list(Requests.joined([Requests.from_records([record]) for record in records]).records()) == records


def test_mypy_is_told_of_no_column_that_records_lack():
    assert Requests.__annotations__.keys() <= set(RequestRecord.__struct_fields__)
