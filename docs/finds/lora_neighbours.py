"""Asks the plain canary one question, alone and then beside a LoRA request: python lora_neighbours.py URL

Exits 1 if its answer changes or the server fails, and 0 if not. docs/finds.md says how to start the server.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

PROMPT = " BAB : dulo fami galeth zoru see KID . KID : mona pulo rinoth samith see BAB . find KID ?"


def ask(model: str) -> str:
    body = {"model": model, "prompt": PROMPT, "max_tokens": 60, "temperature": 0, "ignore_eos": True}
    request = Request(
        f"{sys.argv[1]}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urlopen(request, timeout=120) as response:
        return json.load(response)["choices"][0]["text"]


alone = ask("canary")
with ThreadPoolExecutor() as pool:
    for _ in range(5):
        *_, beside = pool.map(ask, ("canary-equals", "canary-dash", "canary"))
        if beside != alone:
            sys.exit(f"Alone: {alone}\nBeside adapters: {beside}")
print("The fault did not show.")
