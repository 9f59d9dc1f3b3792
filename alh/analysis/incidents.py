"""Events that are findings by themselves: the engine or a probe has said so, and no statistics are needed."""

from alh.analysis.verdict import Evidence, Finding, Shape, Signal
from alh.records import Event, EventKind


def incident(event: Event, now_s: float) -> Finding | None:
    shape, evidence, message = Shape.STEP, Evidence.ENGINE, event.message
    match event.kind:
        case EventKind.ENGINE_EXITED:
            signal, message = Signal.ERRORS, message or "The engine exited."
        case EventKind.KV_DAMAGED:
            signal, message = Signal.ACCEPTANCE_LENGTH, message or "Cached KV blocks changed."
        case EventKind.PREFIX_HITS_FAILED:
            signal, shape, evidence = Signal.CACHE_HIT_RATE, Shape.LEVEL, Evidence.PROBE
        case _:
            return None
    return Finding(
        signal=signal,
        prompt_type=None,
        shape=shape,
        alerted_at_s=now_s,
        baseline=None,
        current=None,
        message=message,
        evidence=evidence,
        onset_s=now_s,
        cache_damaged=True if event.kind is EventKind.KV_DAMAGED else None,
    )
