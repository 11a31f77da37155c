#!/usr/bin/env python3
"""Measures stressctl on LLM servers: its accuracy, its CPU and its memory.

    scripts/llm/benchmark.py target/release/stressctl [--brief] [PART...]

timing   TTFT and TPOT, beside what a mock says that it sent
cpu      CPU for each token, beside aiperf's on the same mock
streams  peak memory with 10,000 streams open
llama    every figure beside aiperf's, on llama.cpp; run it under scripts/llm/with-servers.sh
curve    `sweep concurrency` beside aiperf at each point, on llama.cpp likewise

The first three are the default. aiperf is installed under target/, unless $AIPERF names it.
"""

import argparse
import contextlib
import ctypes
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

HERE = Path(__file__).resolve().parent
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PR_SET_CHILD_SUBREAPER = 36
PATIENCE_S = 900


@contextlib.contextmanager
def timed_server(first_ms: float, each_ms: float) -> Iterator[str]:
    command = [sys.executable, str(HERE / "timed_server.py"), str(first_ms), str(each_ms)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield f"http://127.0.0.1:{server.stdout.readline().strip()}"
        finally:
            server.kill()


def tally(url: str) -> dict:
    with OPENER.open(f"{url}/tally") as response:
        return json.load(response)


def run(command: list[str]) -> None:
    ran = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, check=False)
    if ran.returncode != 0:
        sys.exit(f"{command} failed:\n{ran.stdout[-3000:]}{ran.stderr[-3000:]}")


def ours(program: str, url: str, flags: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        run([program, "--workers", url, "--warmup", "0s", "--out", folder, *flags.split()])
        return json.loads(Path(folder, "summary.json").read_text())


def aiperf_program() -> str:
    home = HERE.parent.parent / "target/aiperf"
    if "AIPERF" not in os.environ and not (home / "bin/aiperf").exists():
        run([sys.executable, "-m", "venv", str(home)])
        run([str(home / "bin/pip"), "install", "aiperf==0.13.0"])
    return os.environ.get("AIPERF", str(home / "bin/aiperf"))


def theirs(url: str, model: str, flags: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        flags += f" --url {url} --model {model} --tokenizer {TOKENIZER} --artifact-dir {folder}"
        flags += " --endpoint-type chat --streaming --use-server-token-count --ui-type none"
        flags += " --no-gpu-telemetry --no-server-metrics --extra-inputs ignore_eos:true"
        run([aiperf_program(), "profile", *flags.split()])
        return json.loads(Path(folder, "profile_export_aiperf.json").read_text())


def row(name: str, mine: float, other: float) -> None:
    print(f"{name:28}{mine:12.3f}{other:12.3f}{mine / other:12.4f}", flush=True)


def heading(title: str, other: str) -> None:
    print(f"\n{title:28}{'stressctl':>12}{other:>12}{'ratio':>12}", flush=True)


def timing(program: str, is_brief: bool) -> None:
    """In an open loop, so that both ends cover the same requests."""
    with timed_server(200, 20) as url:
        flags = f"--rate 20 --output-tokens 50 --duration {3 if is_brief else 20}s"
        tokens, sent = ours(program, url, flags)["tokens"], tally(url)
    assert tokens["answers"] == sent["answers"]
    heading("mean, ms", "the mock")
    for name in ["ttft", "tpot"]:
        row(name, tokens[f"{name}_ns"]["mean"] / 1e6, 1e3 * sent[f"{name}_s"] / sent["answers"])


def cpu_and_tokens(url: str, work: Callable[[], object]) -> tuple[float, int]:
    def cpu_s() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = cpu_s()
    work()
    # aiperf leaves processes to us to wait for, and only then is their CPU counted.
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    return cpu_s() - before, tally(url)["tokens"]


def cpu(program: str, is_brief: bool) -> None:
    """A long run less a short one, which leaves out what it costs to start."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    aiperf_program()
    streams, tokens, each_ms = 100, 256, 10
    with timed_server(50, each_ms) as url:

        def mine(waves: int) -> object:
            duration = f"{waves * (50 + tokens * each_ms) + 500}ms"
            flags = f"--max-infers {streams} --output-tokens {tokens} --duration {duration}"
            return ours(program, url, flags)

        def other(waves: int) -> object:
            flags = f"--concurrency {streams} --request-count {waves * streams} --osl {tokens}"
            return theirs(url, "timed", f"{flags} --isl 128")

        def each_token_us(tool: Callable[[int], object]) -> float:
            short_s, few = cpu_and_tokens(url, lambda: tool(2))
            long_s, many = cpu_and_tokens(url, lambda: tool(5 if is_brief else 20))
            return 1e6 * (long_s - short_s) / (many - few)

        rounds = [(each_token_us(mine), each_token_us(other)) for _ in range(1 if is_brief else 3)]
    heading(f"{streams} streams", "aiperf")
    row("CPU for each token, us", *(statistics.median(tool) for tool in zip(*rounds)))


def streams(program: str, is_brief: bool) -> None:
    """They open over 10 s. Each lasts for longer, and 64 tokens fill its receive buffer."""
    tokens = 10 if is_brief else 64
    server = timed_server(100, 2000 if is_brief else 1000)
    with server as url, tempfile.NamedTemporaryFile("w", suffix=".csv") as trace:
        rows = "".join(f"{index / 1000},{tokens}\n" for index in range(10_000))
        trace.write(f"timestamp,output_tokens\n{rows}")
        trace.flush()
        flags = f"--trace {trace.name} --timeout 60s --stall-threshold 60s"
        summary, sent = ours(program, url, flags), tally(url)
    peak_mib = summary["controller"]["max_rss_bytes"] / 2**20
    print(f"\n{sent['most_open']} streams open at once: {peak_mib:.0f} MiB at most", flush=True)


def llama_figures(url: str) -> dict[str, float]:
    with OPENER.open(f"{url}/metrics") as response:
        lines = [line.split() for line in response.read().decode().splitlines()]
    return {words[0]: float(words[1]) for words in lines if words[0] != "#"}


def llama_seconds(url: str) -> list[float]:
    """What llama.cpp says that it has spent on prompts, and on the tokens after each first one."""
    figures = llama_figures(url)
    return [figures[f"llamacpp:{it}_seconds_total"] for it in ["prompt", "tokens_predicted"]]


def llama(program: str, is_brief: bool) -> None:
    """The server's speed moves with the machine's moods, so each tool is also held to its clock."""
    url, count, tokens = os.environ["LLAMA_URL"], 4 if is_brief else 20, 24
    before = llama_seconds(url)
    flags = f"--rate 0.4 --arrivals constant --duration {2500 * count}ms --prompt-tokens 64"
    summary = ours(program, url, f"{flags} --output-tokens {tokens}")
    between = llama_seconds(url)
    flags = f"--request-rate 0.4 --arrival-pattern constant --request-count {count} --isl 64"
    other = theirs(url, "a", f"{flags} --osl {tokens}")
    after, mine = llama_seconds(url), summary["tokens"]

    heading("llama.cpp, means", "aiperf")
    row("requests", mine["answers"], other["request_count"]["avg"])
    for name in ["input", "output"]:
        row(f"{name} tokens", mine[name] / count, other[f"{name}_sequence_length"]["avg"])
    keys = ["time_to_first_token", "inter_token_latency", "inter_chunk_latency", "request_latency"]
    times = [mine["ttft_ns"], mine["tpot_ns"], mine["itl_ns"], summary["requests"]["latency_ns"]]
    pairs = [(own["mean"] / 1e6, other[key]["avg"]) for own, key in zip(times, keys)]
    for name, pair in zip(["TTFT", "TPOT", "ITL", "latency"], pairs):
        row(f"{name}, ms", *pair)
    for part, (name, each) in enumerate([("TTFT", count), ("TPOT", count * (tokens - 1))]):
        spans = [(before, between), (between, after)]
        own_ms = [1e3 * (end[part] - start[part]) / each for start, end in spans]
        row(f"the server's {name}, ms", *own_ms)
        row(f"{name} over the server's", *(ms / own for ms, own in zip(pairs[part], own_ms)))
    rates = mine["output_per_second"], other["output_token_throughput"]["avg"]
    row("output tokens a second", *rates)


def curve(program: str, is_brief: bool) -> None:
    """Medians over rounds in which the tools take turns, since the server's speed varies."""
    url, tokens, waves = os.environ["LLAMA_URL"], 32, 4 if is_brief else 24

    def mine(count: int, seconds: float) -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            flags = f"--workers {url} --counts {count} --duration {seconds:.0f}s --out {folder}"
            flags += f" --prompt-tokens 32 --output-tokens {tokens} --timeout 60s"
            run([program, "sweep", "concurrency", *flags.split()])
            point = json.loads(Path(folder, "concurrency.json").read_text())["points"][0]
        times = [point[key]["mean"] / 1e6 for key in ["ttft_ns", "tpot_ns"]]
        return [point["output_per_second"], point["output_per_second_per_user"], *times]

    def clock() -> tuple[float, float]:
        """The server's own seconds on later tokens, and how many tokens it has made."""
        return llama_seconds(url)[1], llama_figures(url)["llamacpp:tokens_predicted_total"]

    def both(count: int) -> list[list[float]]:
        flags = f"--concurrency {count} --request-count {waves * count} --isl 32 --osl {tokens}"
        before, other, between = clock(), theirs(url, "a", flags), clock()
        own, after = mine(count, other["benchmark_duration"]["avg"]), clock()
        keys = ["output_token_throughput", "output_token_throughput_per_user"]
        keys += ["time_to_first_token", "inter_token_latency"]
        tools = [own, [other[key]["avg"] for key in keys]]
        for figures, (start, end) in zip(tools, [(between, after), (before, between)]):
            server_ms = 1e3 * (end[0] - start[0]) / ((end[1] - start[1]) * (tokens - 1) / tokens)
            figures += [server_ms, figures[-1] / server_ms]
        return tools

    names = ["tokens a second", "for each user", "TTFT, ms", "TPOT, ms"]
    names += ["the server's TPOT, ms", "TPOT over the server's"]
    for count in [1, 2, 4]:
        rounds = [both(count) for _ in range(1 if is_brief else 3)]
        heading(f"concurrency {count}", "aiperf")
        for place, name in enumerate(names):
            row(name, *(statistics.median(it[tool][place] for it in rounds) for tool in [0, 1]))


def main() -> None:
    parts = {part.__name__: part for part in [timing, cpu, streams, llama, curve]}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("program")
    parser.add_argument("--brief", action="store_true")
    parser.add_argument("parts", nargs="*", default=["timing", "cpu", "streams"])
    given = parser.parse_intermixed_args()
    for name in given.parts:
        parts[name](given.program, given.brief)


if __name__ == "__main__":
    main()
