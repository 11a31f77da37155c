#!/usr/bin/env python3
"""Runs the examples in the README and the manual, given the folder that holds `stressctl`.

It runs today's, and then those of the last release, which must still work as they were written.

- Each Rust block is built, with the manual's Cargo.toml lines, and run. So are the examples that the
  release's manual links to.
- A shell block that follows `<!-- exits N and prints TEXT -->` is run, and held to that.
- Every other `stressctl` command needs a fleet, so only its subcommand and flags are checked.
"""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BLOCK = re.compile(r"(?:<!-- exits (\d) and prints (.+?) -->\n)?```(\w+)\n(.*?)```", re.DOTALL)
PATIENCE_S = 900
RELEASE = "5367011"
# What those examples need beyond the lines that the manual shows.
MORE_DEPENDENCIES = 'stress-report = { path = "../stressctl/stress-report" }\ntempfile = "3"\n'


def run(script: str, folder: Path, status: int = 0, text: str = "") -> None:
    """Stops whatever the script leaves in the background."""
    with tempfile.TemporaryFile("w+") as output:
        shell = subprocess.Popen(
            ["bash", "-c", script], cwd=folder, stdout=output, stderr=output, start_new_session=True
        )
        try:
            shell.wait(PATIENCE_S)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
        output.seek(0)
        printed = output.read()
    if shell.returncode != status or text not in printed:
        sys.exit(f"{script}\n{printed}\nexpected {text!r} and {status}, got {shell.returncode}")


def check_flags(block: str, folder: Path) -> int:
    commands = re.findall(r"^(?:\w+=\S+ )*stressctl (.*)", block.replace("\\\n", " "), re.MULTILINE)
    for command in commands:
        # What another command would print is taken to be a number.
        command = re.sub(r"\$\(.*?\)", "1", command)
        words = shlex.split(re.split(r" [|&>]", command)[0], comments=True)
        # A settings file is read before --help is.
        if "--config" in words:
            del words[words.index("--config") : words.index("--config") + 2]
        run(shlex.join(["stressctl", *words, "--help"]), folder, text="Usage:")
    return len(commands)


def run_programs(blocks: list[tuple[str, str, str, str]], files: list[Path], folder: Path) -> int:
    (folder / "stressctl").symlink_to(ROOT)
    project = folder / "mine"
    (project / "src/bin").mkdir(parents=True)
    shutil.copy(ROOT / "Cargo.lock", project)
    manifest = next(code for _, _, _, code in blocks if code.startswith("[dependencies]"))
    package = '[package]\nname = "mine"\nedition = "2024"\n'
    (project / "Cargo.toml").write_text(package + manifest + MORE_DEPENDENCIES)
    programs = [code for _, _, language, code in blocks if language == "rust" and "fn main" in code]
    programs += [file.read_text() for file in files]
    target = shlex.quote(str(ROOT / "target/doc-examples"))
    for number, code in enumerate(programs):
        (project / f"src/bin/example{number}.rs").write_text(code)
        run(f"cargo run --quiet --target-dir {target} --bin example{number}", project)
    return len(programs)


def run_manual(tree: Path, examples: list[Path]) -> None:
    pages = [tree / "README.md", *sorted((tree / "docs").rglob("*.md"))]
    blocks = [block for page in pages for block in BLOCK.findall(page.read_text())]
    ran = checked = 0
    with tempfile.TemporaryDirectory() as scratch:
        for status, text, language, code in blocks:
            if status:
                run(code, Path(scratch), int(status), text)
                ran += 1
            elif language == "sh":
                checked += check_flags(code, Path(scratch))
        ran += run_programs(blocks, examples, Path(scratch))
    print(f"ran {ran} examples, and checked the flags of {checked} commands")


def main(programs: Path) -> None:
    os.environ["PATH"] = f"{programs.resolve()}:{os.environ['PATH']}"
    run_manual(ROOT, [])
    with tempfile.TemporaryDirectory() as release:
        run(f"git -C {shlex.quote(str(ROOT))} archive {RELEASE} | tar --extract", Path(release))
        run_manual(Path(release), sorted(Path(release).glob("stress-*/examples/*.rs")))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
