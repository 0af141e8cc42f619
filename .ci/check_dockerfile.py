"""Runs the Dockerfile's steps without a container engine, then queries and stops the server.

It needs root, as a build does. A temporary directory stands for the image's `/opt/resift`, this Python for
the base image, and a free loopback port for the published one.
"""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from string import Template
from urllib.request import Request, urlopen

ROOT = Path(__file__).parents[1]
STARTUP_TIMEOUT_SECONDS = 120


def parse_instructions(replacements):
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    for old, new in replacements.items():
        text = text.replace(old, new)
    return [line.split(maxsplit=1) for line in text.splitlines() if line and not line.startswith("#")]


def build_image(instructions):
    """The `subprocess` arguments of a process in the image, and the entry point and health check."""
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).resolve().parent}:{os.defpath}",
        "PYTHONPATH": "",
    }
    process_options = {"env": environment}
    commands = {}
    for keyword, argument in instructions:
        match keyword:
            case "FROM":
                assert argument.startswith(f"python:{sys.version_info.major}.{sys.version_info.minor}-")
            case "WORKDIR":
                process_options["cwd"] = Path(argument)
            case "COPY":
                *sources, target = argument.split()
                (target := process_options["cwd"] / target).mkdir(parents=True, exist_ok=True)
                for source in (ROOT / name for name in sources):
                    if source.is_dir():
                        shutil.copytree(source, target, dirs_exist_ok=True)
                    else:
                        source.copy_into(target)
            case "ARG" | "ENV":
                assignments = shlex.split(Template(argument).substitute(environment))
                environment.update(assignment.split("=", 1) for assignment in assignments)
            case "USER":
                user, group = map(int, argument.split(":"))
                process_options |= {"user": user, "group": group, "extra_groups": []}
            case "RUN":
                subprocess.run(argument, shell=True, check=True, **process_options)
            case "ENTRYPOINT" | "HEALTHCHECK":
                commands[keyword] = json.loads(argument[argument.index("[") :])
            case _:
                assert keyword == "EXPOSE", f"The instruction {keyword} is not implemented."
    return process_options, commands["ENTRYPOINT"], commands["HEALTHCHECK"]


def check_server(process_options, entry_point, health_check, port):
    assert process_options["user"] != 0
    process_options["env"]["RESIFT_API_KEY"] = "test-key"
    with subprocess.Popen([*entry_point, "--port", str(port)], **process_options) as server:
        try:
            deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
            while subprocess.run(health_check, capture_output=True, **process_options).returncode:
                assert server.poll() is None and time.monotonic() < deadline, "The server did not start."
                time.sleep(0.5)
            body = json.dumps({"query": "how long to steep tea", "documents": ["Kites", "Steep tea briefly"]})
            url = f"http://127.0.0.1:{port}/v2/rerank"
            with urlopen(Request(url, body.encode(), {"Authorization": "Bearer test-key"})) as response:
                assert [result["index"] for result in json.load(response)["results"]] == [1, 0]
        finally:
            server.terminate()
    assert server.returncode == -signal.SIGTERM


def main():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)
        replacements = {"0.0.0.0": "127.0.0.1", "8080": str(port), "/opt/resift": directory}
        check_server(*build_image(parse_instructions(replacements)), port)
    print("The Dockerfile's steps give a server that ranks, offline and without root.")


if __name__ == "__main__":
    main()
