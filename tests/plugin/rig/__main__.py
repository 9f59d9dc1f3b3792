"""Runs scenarios on one official vLLM release, with no GPU and no model.

It runs in a Python that has vLLM's dependencies, with the release first on PYTHONPATH. Each line of standard
input is a call, and each line of standard output its answer. Importing vLLM takes many seconds, so that is
done once, and each call gets a fork of its own in which to load the plugin.
"""

import json
import os
import sys
import traceback

answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # vLLM logs to standard output

from tests.plugin.rig import engine, scenarios  # noqa: E402

engine.make_config()  # for the modules that vLLM imports only now

for line in sys.stdin:
    call = json.loads(line)
    if child := os.fork():
        _, status = os.waitpid(child, 0)
        if status:
            print(json.dumps({"error": f"the fork ended with status {status}"}), file=answers, flush=True)
        continue
    os.environ.update(call["environment"])
    try:
        answer = json.dumps({"result": getattr(scenarios, call["scenario"])(**call["arguments"])})
    except Exception:
        answer = json.dumps({"error": traceback.format_exc()})
    print(answer, file=answers, flush=True)
    os._exit(0)
