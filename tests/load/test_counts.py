from alh.load.counts import ChunkEstimator
from alh.model.records import Scrape
from alh.server.completion import Completion


def run_windows(*windows):
    """Each window is 100 requests of ten four-token chunks, with the counters that the server then adds."""
    estimator, completion = ChunkEstimator(draft_tokens=5), Completion()
    completion.chunk_tokens = [1] + [4] * 10
    steps = tokens = requests = 0
    problems = []
    for more_steps, more_requests in [(0, 0), *windows]:
        for _ in range(100 if more_requests else 0):
            estimator.estimate(completion)
        steps, tokens, requests = steps + more_steps, tokens + 41 * more_requests, requests + more_requests
        scrape = Scrape(observed_at=0, spec_steps=steps, output_tokens=tokens, finished_requests=requests)
        problems.append(estimator.check([scrape], in_flight=0))
    return estimator, [problem for problem in problems if problem], estimator.estimate(completion)


def test_counters_that_agree_confirm_the_estimate():
    estimator, problems, counts = run_windows((1000, 100), (1010, 100))
    assert (estimator.confirmed, problems) == (True, [])
    assert (counts.steps, counts.accepted) == (10, 30)


def test_counters_that_keep_disagreeing_end_it_and_say_so_once():
    _, [problem], counts = run_windows((2000, 100), (2000, 100), (2000, 100))
    assert "1,000 steps where its counters show 2,000" in problem
    assert counts.steps is None


def test_one_bad_window_is_forgiven():
    assert run_windows((2000, 100), (1000, 100), (2000, 100))[1] == []


def test_other_clients_traffic_neither_confirms_nor_refutes():
    estimator, problems, _ = run_windows((9000, 300), (9000, 300), (9000, 300))
    assert (estimator.confirmed, problems) == (False, [])


def test_a_little_traffic_of_another_kind_does_not_refute_it():
    """Fifteen requests of another client's take a step for each token."""
    assert run_windows(*[(1600, 115)] * 3)[1] == []


def test_a_worker_that_is_not_read_does_not_refute_it():
    assert run_windows(*[(500, 85)] * 3)[1] == []
