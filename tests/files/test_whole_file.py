import os

from alh.files.whole_file import whole_file


def test_a_file_that_standard_output_goes_to_is_added_to_and_not_replaced(tmp_path):
    (job_log := tmp_path / "job.log").write_text("before\n")
    terminal = os.dup(1)
    try:
        with job_log.open("ab") as redirected:
            os.dup2(redirected.fileno(), 1)
        with whole_file(tmp_path / "/dev/stdout") as stream:
            stream.write(b"report\n")
        os.write(1, b"after\n")
    finally:
        os.dup2(terminal, 1)
        os.close(terminal)
    assert job_log.read_text() == "before\nreport\nafter\n"
