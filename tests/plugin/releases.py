"""Official vLLM releases, each in a process of its own that runs the scenarios in `rig/`."""

import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTHON = ROOT / ".venv-vllm" / "0.32.0" / "bin" / "python"
SOURCES = ROOT / ".venv-vllm" / "releases"


class Release:
    def __init__(self, version):
        for needed in (PYTHON, SOURCES / version):
            if not needed.exists():
                raise FileNotFoundError(f"{needed} is missing; `make test-patches` fetches it")
        self.version = version
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("ALH_", "VLLM_"))
        }
        self._process = subprocess.Popen(
            [PYTHON, "-m", "tests.plugin.rig"],
            cwd=ROOT,
            env=inherited
            | {
                "PYTHONPATH": str(SOURCES / version),
                "PYTHONDONTWRITEBYTECODE": "",  # compiling is most of an import's time
                "TORCHDYNAMO_DISABLE": "1",  # or importing vLLM loads torch's compiler
                "VLLM_PLUGINS": "",
                "VLLM_NO_USAGE_STATS": "1",
                "VLLM_HOST_IP": "127.0.0.1",
                "DO_NOT_TRACK": "1",
                "HF_HUB_OFFLINE": "1",
                "OMP_NUM_THREADS": "1",
            },
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, scenario, environment=None, **arguments):
        call = {"scenario": scenario, "environment": environment or {}, "arguments": arguments}
        print(json.dumps(call), file=self._process.stdin, flush=True)
        answer = json.loads(self._process.stdout.readline() or '{"error": "vLLM could not be imported"}')
        if "error" in answer:
            raise RuntimeError(f"{scenario} on vLLM {self.version}: {answer['error']}")
        return answer["result"]

    def close(self):
        self._process.kill()  # an orderly exit takes seconds
        self._process.communicate()
