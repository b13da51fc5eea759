"""Times ss_keras beside OpenNMT-tf and JoeyNMT, on the same Multi30k pairs, pieces and widths.

    python benchmarks/speed.py MULTI30K_FOLDER --work FOLDER

The first folder holds train, valid and test, each as .de and .en. A stage is skipped if the work
folder holds its result, so delete that to do it again:

    install   PEER/installed.txt    Each peer gets its own environment, from PyPI.
    prepare   data/                 The vocabularies, and the corpus as their pieces.
    learn     SYSTEM/learned.json   Counts the target tokens to 35 BLEU, whatever the load.
    export    SYSTEM/export/        The best model, and later its best batch size.
    time      always                In turn and repeated. Run it on an idle machine.

It prints two Markdown tables, and writes every measurement to speed.json in the work folder.
It needs Linux, and Python 3.11 for the TensorFlow that OpenNMT-tf uses.
"""

import argparse
import contextlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, NoReturn

from speed_workers import report

WORKERS = Path(__file__).resolve().parent / "speed_workers"
STAGES = ("install", "prepare", "learn", "export", "time")
REQUIREMENTS = {
    "opennmt": ["OpenNMT-tf[tensorflow]==2.32.0", "tensorflow==2.12.1"],
    "joeynmt": ["joeynmt==2.3.0", "torch==2.13.0", "importlib_metadata"],
}
# ss_keras asks for TensorFlow's pooling allocator itself. The peers get the like of it.
ENVIRONMENTS = {
    "ss_keras": {"TF_CPU_ALLOCATOR_USE_BFC": "true"},
    "opennmt": {"TF_CPU_ALLOCATOR_USE_BFC": "true", "TF_ENABLE_ONEDNN_OPTS": "1"},
    "joeynmt": {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**31)},
}
# No GPU; and bytecode is kept, so that start-up does not depend on how a package was installed.
FOR_ALL = {"CUDA_VISIBLE_DEVICES": "", "PYTHONDONTWRITEBYTECODE": "", "TF_CPP_MIN_LOG_LEVEL": "2"}


def announce(message: str) -> None:
    print(time.strftime("%H:%M:%S"), message, file=sys.stderr, flush=True)


class System(NamedTuple):
    name: str
    work: Path

    @property
    def folder(self) -> Path:
        return self.work / self.name

    @property
    def python(self) -> str:
        return str(self.folder / "venv/bin/python") if self.name in REQUIREMENTS else sys.executable

    def log(self, command: str) -> Path:
        return self.folder / f"{command}.log"

    @contextlib.contextmanager
    def start(self, command: str) -> Iterator[subprocess.Popen]:
        """A worker's process, which ends when its input is closed."""
        announce(f"{self.name}: {command}")
        script = WORKERS / f"{self.name}_worker.py"
        with (
            self.log(command).open("w") as log,
            subprocess.Popen(
                [self.python, script, command, self.work / "data", self.folder],
                env={
                    **ENVIRONMENTS[self.name],
                    **os.environ,
                    **FOR_ALL,
                    "PYTHONPATH": str(WORKERS.parent),
                },
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            ) as process,
        ):
            yield process

    def fail(self, command: str) -> NoReturn:
        sys.exit(f"{self.name} failed in `{command}`. See {self.log(command)}.")

    def run(self, command: str) -> None:
        with self.start(command) as process:
            if process.wait():
                self.fail(command)


class Worker:
    """A process that has warmed up, and is idle except while it measures."""

    def __init__(self, system: System, command: str, stack: contextlib.ExitStack) -> None:
        self.system, self.command, start = system, command, time.perf_counter()
        self.process = stack.enter_context(system.start(command))
        warm = self._read()
        self.record = {"warm": warm, "seconds_to_warm": time.perf_counter() - start, "rounds": []}

    def _read(self) -> dict:
        if not (line := self.process.stdout.readline()):
            self.system.fail(self.command)
        return json.loads(line)

    def measure(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(b"\n")
        self.record["rounds"].append(self._read())


def install(system: System) -> None:
    installed = system.folder / "installed.txt"
    if system.name not in REQUIREMENTS or installed.exists():
        return
    announce(f"{system.name}: install")
    pip = [system.python, "-m", "pip"]
    subprocess.run([sys.executable, "-m", "venv", system.folder / "venv"], check=True)
    subprocess.run([*pip, "install", "-q", *REQUIREMENTS[system.name]], check=True)
    installed.write_bytes(subprocess.check_output([*pip, "freeze"]))


def prepare(multi30k: Path, data: Path) -> None:
    if not data.exists():
        announce("prepare")
        partial = data.with_suffix(".partial")
        subprocess.run([sys.executable, WORKERS / "prepare.py", multi30k, partial], check=True)
        partial.rename(data)


def learn(system: System) -> None:
    if not (system.folder / "learned.json").exists():
        shutil.rmtree(system.folder / "export", ignore_errors=True)
        system.run("learn")


def export(system: System) -> None:
    if (system.folder / "export").exists():
        return
    try:
        system.run("export")
    except BaseException:
        shutil.rmtree(system.folder / "export", ignore_errors=True)
        raise


def time_systems(systems: list[System], rounds: int) -> dict:
    cpuinfo, ours = Path("/proc/cpuinfo").read_text(), systems[0]
    training = [(system, "train") for system in systems]
    if {"avx512_bf16", "amx_bf16"} & set(cpuinfo.split()):
        training.append((ours, "train_bfloat16"))
    records = {
        system.name: {"learned": json.loads((system.folder / "learned.json").read_text())}
        for system in systems
    }
    for system in systems:
        system.run("tune")
    training += [(ours, "sampling"), (ours, "matmul")]
    for group in (training, [(system, "decode") for system in systems]):
        with contextlib.ExitStack() as stack:
            workers = [Worker(system, command, stack) for system, command in group]
            for number in range(rounds):
                announce(f"round {number + 1} of {rounds}")
                for worker in reversed(workers) if number % 2 else workers:
                    worker.measure()
        for worker in workers:
            records[worker.system.name][worker.command] = worker.record
    model_name = re.search(r"model name\s*: (.*)", cpuinfo)
    return {
        "processor": model_name[1] if model_name else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "rounds": rounds,
        "systems": records,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("multi30k", type=Path, help="the corpus's folder")
    parser.add_argument("--work", type=Path, required=True, help="keeps what each stage makes")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--until", choices=STAGES, default="time", help="the last stage to run")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    for name in (f"{split}.{x}" for split in ("train", "valid", "test") for x in ("de", "en")):
        if not (arguments.multi30k / name).is_file():
            parser.error(f"{arguments.multi30k} has no {name}")

    work, stages = arguments.work.resolve(), STAGES[: STAGES.index(arguments.until) + 1]
    systems = [System(name, work) for name in report.TITLES]
    for system in systems:
        system.folder.mkdir(parents=True, exist_ok=True)
        install(system)
    if "prepare" in stages:
        prepare(arguments.multi30k, work / "data")
    for name, stage in (("learn", learn), ("export", export)):
        for system in systems if name in stages else ():
            stage(system)
    if "time" in stages:
        record = time_systems(systems, arguments.rounds)
        (work / "speed.json").write_text(json.dumps(record, indent=2))
        print(report.render(record))


if __name__ == "__main__":
    main()
