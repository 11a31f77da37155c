"""A chat server on 127.0.0.1 whose timing is known. It prints its port, and serves until killed.

    timed_server.py FIRST_MS EACH_MS

A request's first token is sent FIRST_MS after it came, and each later one EACH_MS after that. GET
/tally gives what was really sent since it was last asked. On a busy machine that is later.
"""

import asyncio
import json
import resource
import sys
import time
from dataclasses import asdict, dataclass

FIRST_S, EACH_S = (float(ms) / 1e3 for ms in sys.argv[1:3])


@dataclass
class Tally:
    answers: int = 0
    tokens: int = 0
    ttft_s: float = 0.0
    tpot_s: float = 0.0
    most_open: int = 0


def framed(data: str) -> bytes:
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data.encode())


def event(choices: list[dict], **rest: dict) -> bytes:
    """About as long as vLLM's."""
    head = {"id": "chatcmpl-" + 32 * "0", "object": "chat.completion.chunk", "created": 1 << 30}
    return framed(json.dumps({**head, "model": "timed", "choices": choices, **rest}))


def choice(delta: dict, reason: str | None = None) -> bytes:
    return event([{"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}])


HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
ROLE, TOKEN = choice({"role": "assistant", "content": ""}), choice({"content": " word"})


class Server:
    def __init__(self) -> None:
        self.tally, self.open = Tally(), 0

    async def stream(self, request: dict, writer: asyncio.StreamWriter) -> None:
        came, times = time.monotonic(), []
        count = request.get("max_tokens") or request["max_completion_tokens"]
        self.open += 1
        self.tally.most_open = max(self.tally.most_open, self.open)
        writer.write(HEAD + ROLE)
        for index in range(count):
            await asyncio.sleep(came + FIRST_S + index * EACH_S - time.monotonic())
            times.append(time.monotonic())
            writer.write(TOKEN)
        usage = {"prompt_tokens": 128, "completion_tokens": count, "total_tokens": 128 + count}
        ending = choice({}, "length") + event([], usage=usage) + framed("[DONE]")
        writer.write(ending + b"0\r\n\r\n")
        self.open -= 1
        self.tally.answers += 1
        self.tally.tokens += count
        self.tally.ttft_s += times[0] - came
        self.tally.tpot_s += (times[-1] - times[0]) / max(count - 1, 1)

    def whole(self, path: str) -> bytes:
        status, body = 404, "{}"
        if path == "/v1/models":
            status, body = 200, json.dumps({"object": "list", "data": [{"id": "timed"}]})
        elif path == "/tally":
            status, body, self.tally = 200, json.dumps(asdict(self.tally)), Tally()
        return f"HTTP/1.1 {status} X\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
                length = head.partition("content-length: ")[2].partition("\r")[0]
                body, path = await reader.readexactly(int(length or 0)), head.split(" ")[1]
                if path == "/v1/chat/completions":
                    await self.stream(json.loads(body), writer)
                else:
                    writer.write(self.whole(path))
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()


async def main() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    server = await asyncio.start_server(Server().serve, "127.0.0.1", 0, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
