from itertools import islice

import msgspec
import yaml

from alh.workload.generated import GeneratedPlan
from alh.workload.spec import Spec

SMALL = "tokens: {shared: 30, hot_type: [60, 90], cold_type: [30, 60], fresh: [20, 40]}\n"


def spec_of(text):
    return msgspec.convert(yaml.safe_load(SMALL) | yaml.safe_load(text), Spec)


def plan_of(text, seed=0):
    return GeneratedPlan(spec_of(text), seed)


def first(plan, count):
    return [planned.write() for planned in islice(plan.requests(), count)]


def whole_text(prompt):
    return (prompt.system or "") + "".join(message["content"] for message in prompt.messages) + prompt.text
