"""How many requests of the canary workload it takes the step oracle to catch `stale-lookahead`.

python -m benchmarks.step_oracle --seeds 8191 1 2 [--healthy] [--requests 1000]

The embedded engine runs in this process on a simulated clock, so the machine's load changes nothing. Its requests and
their rechecks go to the real detector. There is no HTTP, warm-up, sentinel or cancellation.
"""

import argparse
import heapq
from collections.abc import Iterator
from random import Random

import torch

from alh.analysis.detector import Detector
from alh.canary.oracle import allowed_steps, recited_records, words_of
from alh.canary.vocabulary import TOKEN_IDS
from alh.engine.build import build_engine
from alh.engine.options import Fault, Options
from alh.engine.request import Request
from alh.model.batch import Batch
from alh.model.records import RequestRecord, Role, Way
from alh.workload.generated import GeneratedPlan
from alh.workload.prompt import Prompt
from alh.workload.spec import load_spec

_STEP_S, _TOKEN_S = 0.009, 0.00005  # which give the 17 requests a second of a soak on two idle cores
_SPEC = load_spec("canary")


def records(seed: int, faults: frozenset[Fault]) -> Iterator[RequestRecord]:
    engine = build_engine(Options(faults=faults, max_num_seqs=_SPEC.engine.max_sequences or 1))
    plan, rng, now = GeneratedPlan(_SPEC, seed).requests(), Random(seed), 0.0
    due = [0.0] * (_SPEC.arrivals.clients or 1)
    open_requests: dict[Request, tuple[Prompt, Way | None, float]] = {}

    def send(prompt: Prompt, way: Way | None) -> None:
        salt = f"{prompt.prompt_id}" if way is Way.COLD else None
        tokens = [TOKEN_IDS[word] for word in words_of(prompt.text)]
        engine.scheduler.add(request := Request(tokens, prompt.max_tokens, cache_salt=salt))
        open_requests[request] = prompt, way, now

    while True:
        now = now if open_requests else max(now, due[0])
        while due and due[0] <= now:
            heapq.heappop(due)
            send(next(plan).write(), None)
        chunks = engine.scheduler.schedule()
        now += _STEP_S + _TOKEN_S * sum(len(chunk.tokens) for chunk in chunks)
        for progress in engine.scheduler.update(chunks, engine.runner.execute(chunks)):
            if progress.finish_reason:
                prompt, way, sent_at = open_requests.pop(progress.request)
                yield (record := _record(progress.request, prompt, way, sent_at, now))
                if record.misses_steps and way is not Way.COLD:
                    send(prompt, Way.COLD if way else Way.CACHED)
                else:
                    heapq.heappush(due, now + rng.expovariate(1 / _SPEC.arrivals.pause_s))


def _record(request: Request, prompt: Prompt, way: Way | None, sent_at: float, now: float) -> RequestRecord:
    answer = words_of(prompt.answer or "")
    is_right = request.output == [TOKEN_IDS[word] for word in answer]
    return RequestRecord(
        timestamp=sent_at,
        latency_s=now - sent_at,
        role=Role.RECHECK if way else Role.TRAFFIC,
        way=way,
        prompt_type=prompt.prompt_type,
        prompt_id=prompt.prompt_id,
        output_tokens=len(answer),
        answer_correct=is_right,
        spec_steps=len(request.accepted_per_step),
        accepted_tokens=sum(request.accepted_per_step),
        allowed_steps=allowed_steps(answer, _SPEC.engine.draft_tokens) if is_right else None,
        recited_records=recited_records(prompt.answer or ""),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[8191, *range(19)])
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--healthy", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for seed in arguments.seeds:
        detector, sent, misses = Detector(_SPEC.policy, is_soak=True), 0, []
        for record in records(seed, frozenset(() if arguments.healthy else [Fault.STALE_LOOKAHEAD])):
            sent += record.role is Role.TRAFFIC
            misses += [sent] * (record.role is Role.TRAFFIC and record.misses_steps)
            if (alerts := detector.feed(Batch.of([record]))) or sent >= arguments.requests:
                named = ", ".join(alert.prompt_type or "all" for alert in alerts) or "nothing"
                when = f"{sent} requests and {record.observed_at:.0f} s"
                print(f"seed {seed}: {named} after {when}; misses at {misses}", flush=True)
                break


if __name__ == "__main__":
    main()
