"""Which replica takes which prompt type. Each has a cache of its own, so a type stays where it is cached."""

from collections.abc import Mapping

Placement = Mapping[str, tuple[int, ...]]  # from a type's name to its replicas; the first takes its sentinels


def place_types(shares: Mapping[str, float], replicas: int) -> Placement:
    """Heaviest first, each to the replica with the least so far (Graham's rule).

    A type has several replicas only when there are too few types for every replica to get load.
    """
    loads = [0.0] * replicas
    placement: dict[str, tuple[int, ...]] = {}
    for name in sorted(shares, key=shares.__getitem__, reverse=True):
        lightest = loads.index(min(loads))
        placement[name] = (lightest,)
        loads[lightest] += shares[name]
    for idle in (replica for replica, load in enumerate(loads) if not load):
        busiest = max(placement, key=lambda name: shares[name] / len(placement[name]))
        placement[busiest] += (idle,)
    return placement
