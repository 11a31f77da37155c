#!/usr/bin/env python3
"""Runs the examples in the README and the manual, given the folder that holds `stressctl`.

- Each Rust block in docs/library.md is built, with that page's Cargo.toml lines, and run.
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


def run_library_page(folder: Path) -> int:
    blocks = BLOCK.findall((ROOT / "docs/library.md").read_text())
    (folder / "stressctl").symlink_to(ROOT)
    project = folder / "mine"
    (project / "src/bin").mkdir(parents=True)
    shutil.copy(ROOT / "Cargo.lock", project)
    manifest = "".join(code for _, _, language, code in blocks if language == "toml")
    (project / "Cargo.toml").write_text(f'[package]\nname = "mine"\nedition = "2024"\n{manifest}')
    programs = [code for _, _, language, code in blocks if language == "rust"]
    target = shlex.quote(str(ROOT / "target/doc-examples"))
    for number, code in enumerate(programs):
        (project / f"src/bin/example{number}.rs").write_text(code)
        run(f"cargo run --quiet --target-dir {target} --bin example{number}", project)
    return len(programs)


def main(programs: Path) -> None:
    os.environ["PATH"] = f"{programs.resolve()}:{os.environ['PATH']}"
    ran = checked = 0
    with tempfile.TemporaryDirectory() as scratch:
        for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
            for status, text, language, code in BLOCK.findall(page.read_text()):
                if status:
                    run(code, Path(scratch), int(status), text)
                    ran += 1
                elif language == "sh":
                    checked += check_flags(code, Path(scratch))
        ran += run_library_page(Path(scratch))
    print(f"ran {ran} examples, and checked the flags of {checked} commands")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
