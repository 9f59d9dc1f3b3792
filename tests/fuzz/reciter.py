"""A sound server that answers as the canary does, from the grammar alone. A subclass plants a fault."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import cycle, islice

from alh.canary.vocabulary import KEYS, RARE_WORDS, TOKEN_IDS

BLOCK, DRAFTS = 32, 5
BY_POSITION = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
WORDS = {number: word for word, number in TOKEN_IDS.items()}
RARE, ARE_KEYS = set(RARE_WORDS), set(KEYS)


def recite(prompt, count):
    if " ?" not in prompt:
        return list(islice(cycle([" balo", " bami", " bana"]), count))
    asked = len(prompt) - 1 - prompt[::-1].index(" ?")
    starts = {
        word: at for at, word in enumerate(prompt[:asked]) if word in ARE_KEYS and prompt[at + 1] == " :"
    }
    key, answer, said = prompt[asked - 1], [], len(prompt) - asked - 1
    while len(answer) < said + count:
        answer += prompt[starts[key] : prompt.index(" .", starts[key]) + 1]
        key = answer[-2]
    return answer[said : said + count]


def in_steps(answer):
    steps = [answer[:1], []]
    for word in answer[1:]:
        steps[-1].append(word)
        if word in RARE or len(steps[-1]) > DRAFTS:
            steps.append([])
    return [step for step in steps if step]


class Reciter:
    model = "canary"
    gives_counts = True
    refuses = ("tools", "response_format")

    def __init__(self):
        self.blocks, self.usage, self.requests = set(), 0.0, 0

    def answer(self, body, prompt):
        return recite(prompt, body["max_tokens"])

    def steps(self, body, prompt, answer):
        return in_steps(answer)

    def hit(self, body, prompt):
        keys = [hash((body.get("cache_salt"), *prompt[:end])) for end in range(BLOCK, len(prompt), BLOCK)]
        held = sum(key in self.blocks for key in keys)
        self.blocks.update(keys)
        return max(held - 1, 0) * BLOCK

    def chunks(self, body, prompt):
        self.requests += 1
        answer, cached = self.answer(body, prompt), self.hit(body, prompt)
        steps, reason, choices = self.steps(body, prompt, answer), "length", body.get("n", 1)
        for stop in body.get("stop", ()):
            steps, reason = [["".join(answer).partition(stop)[0]]], "stop"
        chunks = [
            {
                "choices": [
                    {
                        "index": index,
                        "text": "".join(step),
                        "finish_reason": reason if step is steps[-1] else None,
                    }
                ]
            }
            for index in range(choices)
            for step in steps
        ]
        if body.get("logprobs") is not None:
            for chunk, step in zip(chunks, cycle(steps)):
                top = [{word: -0.01, " other": -9.0} for word in step]
                logprobs = {"tokens": step, "token_logprobs": [-0.01] * len(step), "top_logprobs": top}
                chunk["choices"][0]["logprobs"] = logprobs
        usage = {"prompt_tokens": len(prompt), "completion_tokens": choices * len(answer)}
        counts = {"num_spec_steps": len(steps) - 1, "num_draft_tokens": DRAFTS * (len(steps) - 1)}
        counts |= {"num_accepted_draft_tokens": max(len(answer) - len(steps), 0), "num_spec_tokens": DRAFTS}
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        metrics = {"speculative_decoding": counts} if self.gives_counts else None
        return [*chunks, {"choices": [], "usage": usage, "metrics": metrics}]

    def page(self, path):
        if path == "/v1/models":
            return json.dumps({"data": [{"id": self.model, "max_model_len": 4096, "owned_by": "vllm"}]})
        if path == "/version":
            return '{"version": "1.2.3"}'
        return (
            f'vllm:cache_config_info{{block_size="{BLOCK}",num_gpu_blocks="9000"}} 1\n'
            f"vllm:num_requests_running 0\nvllm:kv_cache_usage_perc {self.usage}\n"
        ) + "".join(f'{BY_POSITION}{{position="{at}"}} 1\n' for at in range(DRAFTS))

    def post(self, body):
        if refused := [name for name in self.refuses if name in body]:
            return 400, json.dumps({"error": {"message": f"no {refused[0]}"}})
        given = body["messages"][0]["content"] if "messages" in body else body["prompt"]
        prompt = (
            [f" {word}" for word in given.split()] if isinstance(given, str) else [WORDS[i] for i in given]
        )
        chunks = self.chunks(body, prompt)
        if body.get("stream"):
            return 200, "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
        return 200, json.dumps(chunks[-1] | {"choices": [chunk["choices"][0] for chunk in chunks[:-1]]})


@contextmanager
def serving(reciter):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, reciter.page(self.path))

        def do_POST(self):
            self.reply(*reciter.post(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

        def reply(self, status, text):
            with suppress(ConnectionError):
                self.wfile.write(f"HTTP/1.0 {status} -\r\n\r\n{text}".encode())

    class Server(HTTPServer):  # one request at a time, in their order, so that every run is the same
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
