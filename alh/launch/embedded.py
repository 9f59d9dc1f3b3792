"""The command for alh's own engine."""

import os
import sys

from alh.errors import ENGINE_LIBRARIES, require_libraries
from alh.launch.command import LOOPBACK, EngineCommand, free_port
from alh.launch.target import Target
from alh.workload.spec import EngineSettings

# Without -P, a file in the user's folder could stand in for a module.
PYTHON_MODULE = (sys.executable, "-P", "-m")


def embedded_command(target: Target, settings: EngineSettings) -> EngineCommand:
    require_libraries(ENGINE_LIBRARIES, "without --url or --engine, alh launches its embedded engine. That")
    port = free_port()
    argv = [*PYTHON_MODULE, "alh", "serve", "--host", LOOPBACK, "--port", str(port)]
    argv += ["--draft-tokens", str(settings.draft_tokens)]
    if target.model:
        argv += ["--model", target.model]
    if target.device:
        argv += ["--device", target.device]
    if settings.max_sequences:
        argv += ["--max-num-seqs", str(settings.max_sequences)]
    if settings.kv_blocks:
        argv += ["--kv-blocks", str(settings.kv_blocks)]
    for fault in target.faults:
        argv += ["--fault", fault]
    return EngineCommand(
        argv=(*argv, *target.engine_args), environment=os.environ, url=f"http://{LOOPBACK}:{port}"
    )
