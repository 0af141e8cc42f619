"""Runs every fenced block of the README and the docs: a page's blocks in order, in one working directory.

A Python block is a script of its own. `print(...)  # TEXT` must print TEXT, unless that ends in a period.
The output that a console block shows must match in all but its figures, which are those of the real data:
every line of it in the README, and elsewhere the first, since verdicts and advice follow from the figures.
"""

import os
import re
import shlex
import signal
import socket
import ssl
import subprocess
import sysconfig
import tempfile
import tomllib
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from dask_cluster import wait_until
from markdown_it import MarkdownIt

import resift
from resift.study.spec import read_spec

ROOT = Path(__file__).parents[2]

READY_MESSAGES = {
    "resift serve": "Serving at",
    "dask scheduler": "Scheduler at",
    "dask worker": "Registered to",
}
"""Commands that keep running until their block ends, and the message that each prints when it is ready."""

LOOPBACK_REPLACEMENTS = {
    r"(HOST|localhost|127\.0\.0\.1):(8786|8080)": "127.0.0.1:{port}",
    r"^(resift serve.*?)( --host \S+)?$": r"\1 --host 127.0.0.1 --port {port}",
    r"--host (HOST|127\.0\.0\.1) --port 8786": "--host 127.0.0.1 --port {port}",
    r"WORKER_HOST": "127.0.0.1",
    r"^torchrun": "torchrun --master-addr 127.0.0.1 --master-port {port}",
    r"^accelerate launch": "accelerate launch --main_process_ip 127.0.0.1 --main_process_port {port}",
}
"""Every server listens on a free loopback port."""

PARSE_ONLY_SCRIPT = """
import argparse, os, runpy, sys
parse = argparse.ArgumentParser.parse_args
argparse.ArgumentParser.parse_args = lambda *args: sys.exit(not parse(*args))
sys.argv.pop(0)
sys.path.insert(0, "benchmarks")
runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
"""


def check_extras(text, session):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert (match := re.fullmatch(r'pip install (?:\.|"\.\[(.*)\]")', text)), text
    assert not match[1] or set(match[1].split(",")) <= extras.keys(), text


def check_make_target(text, session):
    session.run_command(f"{text} --dry-run", ROOT)


def check_flags(text, session):
    session.run_command(text.replace("python", f"python -c {shlex.quote(PARSE_ONLY_SCRIPT)}", 1), ROOT)


def check_command_flags(text, session):
    session.run_command(f"{text} --help")  # An unknown flag is an error before the help is shown.


def check_shell_syntax(text, session):
    session.run_command(f"bash -n -c {shlex.quote(text)}")


def check_python_syntax(text, session):
    compile(text, "example", "exec")


STATIC_CHECKS = {
    r"^pip install": check_extras,  # It would change the environment of the tests.
    r"^make ": check_make_target,  # It installs, and `make test` would run this test. CI runs both.
    r"^python -m venv": check_shell_syntax,  # It installs a benchmark's peer.
    r"^docker ": check_shell_syntax,  # .ci/check_dockerfile.py runs the image's steps.
    r"^python benchmarks/": check_flags,  # They take many minutes, or a GPU.
    r"from dask_jobqueue import": check_python_syntax,  # It needs SLURM.
    r"^resift compress": check_command_flags,  # It depends on timings. tests/compression replaces them.
    r"resift\.compress\(": check_python_syntax,
}


def parse_blocks(page):
    text = page.read_text(encoding="utf-8")
    fences = [token for token in MarkdownIt().parse(text) if token.type == "fence"]
    assert 2 * len(fences) == text.count("```")
    return [(fence.map[0] + 1, fence.info, fence.content) for fence in fences if fence.info != "text"]


def parse_commands(text, prompt):
    """Each command of a block without its comment, and the lines of output shown under it."""
    commands = []
    lines = iter(text.splitlines())
    for line in lines:
        if line in ("", "...") or (not prompt and line.startswith("# ")):
            continue
        if not line.startswith(prompt):
            commands[-1][1].append(line)
            continue
        while subprocess.run(["bash", "-nc", line], capture_output=True).returncode or line.endswith("\\"):
            line += "\n" + next(lines)
        commands.append((re.sub(r"(^|\s+)# .*", "", line.removeprefix(prompt)), []))
    return commands


def normalize_line(line):
    """A line without its figures and its alignment."""
    return re.sub(r"(?<![\w@])[-+]?\d[\d.,/]*|-{2,}", "#", " ".join(line.split()))


def list_listening_hosts(process):
    parent = psutil.Process(process.pid)
    sockets = [item for member in (parent, *parent.children(True)) for item in member.net_connections()]
    return {item.laddr.ip for item in sockets if item.status == psutil.CONN_LISTEN}


def check_certificate_required(port, certificate):
    """The scheduler sends its handshake only to a client that has the private key."""

    def receives_handshake(has_key):
        context = ssl.create_default_context(cafile=certificate)
        context.check_hostname = False
        if has_key:
            context.load_cert_chain(certificate)
        with (
            suppress(ssl.SSLError, ConnectionError),
            context.wrap_socket(socket.create_connection(("127.0.0.1", port), 60)) as connection,
        ):
            return bool(connection.recv(1))
        return False

    assert certificate.stat().st_mode & 0o777 == 0o600
    assert receives_handshake(has_key=True) and not receives_handshake(has_key=False)


class ShellSession:
    """The shell that runs one block."""

    def __init__(self, page, directory, env, stack):
        self.page = page
        self.directory = directory
        self.env = env
        self.stack = stack
        self.assignments = ""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]

    @contextmanager
    def start_process(self, command, directory=None):
        """Yields the process, and a function that reads its output so far. Its children are killed too."""
        with tempfile.NamedTemporaryFile() as log:
            process = subprocess.Popen(
                ["bash", "-eo", "pipefail", "-c", self.assignments + command],
                cwd=directory or self.directory,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                yield process, lambda: Path(log.name).read_text(encoding="utf-8")
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def run_command(self, command, directory=None):
        with self.start_process(command, directory) as (process, read_output):
            assert process.wait(600) == 0, f"{command}\n{read_output()}"
            return read_output()

    def run_example(self, command):
        """Run a documented command, on loopback. Return its output."""
        if re.match(r"(export )?\w+=(\S*|\$\(.*\))$", command):
            self.assignments += f"{command}\n"
        for pattern, replacement in LOOPBACK_REPLACEMENTS.items():
            command = re.sub(pattern, replacement.format(port=self.port), command)
        ready_message = next(
            (text for prefix, text in READY_MESSAGES.items() if command.startswith(prefix)), None
        )
        if not ready_message:
            return self.run_command(command)
        if command.startswith("dask"):  # Its defaults would listen on every interface.
            assert re.search(r"--host 127\.0\.0\.1 .* --dashboard-address 127\.0\.0\.1:0", command)
        # The fork server is bypassed, because its processes are not descendants of the shell.
        command = f"{shlex.quote(sysconfig.get_path('scripts'))}/{command}"
        process, read_output = self.stack.enter_context(self.start_process(command))
        wait_until(lambda: ready_message in read_output() or process.poll() is not None)
        assert process.poll() is None, f"{command}\n{read_output()}"
        assert list_listening_hosts(process) == {"127.0.0.1"}
        if "--protocol tls" in command:
            check_certificate_required(self.port, self.directory / "cluster.pem")
        return read_output()

    def check_without_running(self, text):
        """Return whether `text` is an example that cannot run here."""
        if check := next(
            (check for pattern, check in STATIC_CHECKS.items() if re.search(pattern, text)), None
        ):
            check(text, self)
        return bool(check)


def run_shell(text, session, prompt=""):
    for command, expected_lines in parse_commands(text, prompt):
        if not session.check_without_running(command):
            check_output(
                expected_lines if session.page.name == "README.md" else expected_lines[:1],
                session.run_example(command),
            )


def check_output(expected_lines, output):
    actual_lines = map(normalize_line, output.splitlines())
    for line in expected_lines:
        pattern = re.escape(normalize_line(line)).replace(re.escape("..."), ".*")
        assert any(re.fullmatch(pattern, actual) for actual in actual_lines), f"{line}\nis not in\n{output}"


def run_python(text, session):
    if not session.check_without_running(text):
        (session.directory / "example.py").write_text(text, encoding="utf-8")
        actual_lines = [line.split() for line in session.run_command("python example.py").splitlines()]
        for expected in re.findall(r"^print\(.*\)  # (.*[^.\n])$", text, re.MULTILINE):
            # A score depends a little on the precision that the processor gets.
            assert pytest.approx(parse_numbers(expected.split()), abs=0.025) in map(
                parse_numbers, actual_lines
            )


def parse_numbers(texts):
    return [float(text) if re.fullmatch(r"\d+\.\d+", text) else text for text in texts]


def run_spec(text, session):
    assert read_spec(tomllib.loads(text)).arms
    first_seed_only = re.sub(r"^(seeds = \[\d+).*", r"\1]", text, flags=re.MULTILINE)
    (session.directory / "spec.toml").write_text(first_seed_only, encoding="utf-8")
    session.run_command("resift study spec.toml -o from-spec")


def check_table(text, session):
    """The block shows the layout of pairs.csv."""
    (session.directory / "example.csv").write_text(text, encoding="utf-8")
    assert resift.load(session.directory / "example.csv").qrels
    assert (session.directory / "pairs.csv").read_text().splitlines()[0] == text.splitlines()[0]


RUNNERS = {
    "python": run_python,
    "sh": run_shell,
    "console": lambda text, session: run_shell(text, session, "$ "),
    "toml": run_spec,
    "csv": check_table,
}


def test_every_example_runs(page, working_directory, environment):
    for line_number, language, text in parse_blocks(page):
        print(f"The block at {page.name}:{line_number}")
        assert language in RUNNERS, f"Mark the block as text, or as one of {list(RUNNERS)}."
        with ExitStack() as stack:
            RUNNERS[language](text, ShellSession(page, working_directory, environment, stack))


def test_documented_nfcorpus_rows_that_need_no_model_are_correct(shared):
    """The re-ranked row would take minutes."""
    collection = resift.load(shared / "nfcorpus")
    text = (ROOT / "docs/performance.md").read_text(encoding="utf-8")
    first_stage = resift.retrieve(collection)
    ceiling = {
        query_id: {passage_id: collection.qrels[query_id].get(passage_id, 0) for passage_id in hits}
        for query_id, hits in first_stage.items()
    }
    measures = re.search(r"^Run +(.*)", text, re.MULTILINE)[1].split()
    for name, run in (("first stage", first_stage), ("ceiling", ceiling)):
        means = resift.evaluate(collection.qrels, run, measures).means
        documented = re.search(rf"^{name} +(.*)", text, re.MULTILINE)[1].split()
        assert documented == [f"{means[measure]:.4f}" for measure in measures]
