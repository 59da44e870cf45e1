"""This checkout beside an earlier revision: does it give the same outputs, and as quickly?

A trace's corpus is the corpus.jsonl beside it. The exit status is 1 if any output differs.
"""

import argparse
import filecmp
import importlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from eval import speed
from eval.workload import topical
from weaver import Weaver

ROOT = Path(__file__).parent.parent
ROUNDS = 9


def check_out(revision: str, folder: Path) -> Path:
    archive = folder / "weaver.tar"
    subprocess.run(["git", "archive", "-o", archive, revision, "weaver"], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, tree := folder / "tree")
    return tree


def differences(tree: Path, traces: Sequence[Path], folder: Path) -> tuple[list[str], int]:
    """Return the cases whose outputs differ, and the number of all cases."""
    runs = []
    for source, out in ((tree, before := folder / "before"), (ROOT, after := folder / "after")):
        out.mkdir()
        command: list[str | Path] = [
            sys.executable,
            "-P",
            ROOT / "eval" / "outputs.py",
            out,
            *traces,
        ]
        variables = {"PYTHONPATH": str(source), "PYTHONHASHSEED": "0"}
        runs.append(subprocess.Popen(command, env=os.environ | variables))
    if [run.wait() for run in runs] != [0, 0]:
        sys.exit("eval/outputs.py failed")
    names = sorted({*(file.name for out in (before, after) for file in out.iterdir())})
    _, unequal, missing = filecmp.cmpfiles(before, after, names, shallow=False)
    return unequal + missing, len(names)


def weaver_of(tree: Path) -> Any:
    """Import another revision's Weaver into this process, so that the two can take turns."""
    with patch.dict(sys.modules), patch.object(sys, "path", [str(tree), *sys.path]):
        for name in [name for name in sys.modules if name.partition(".")[0] == "weaver"]:
            del sys.modules[name]
        return importlib.import_module("weaver").Weaver


def compare_times(earlier: Any, traces: Sequence[Path]) -> None:
    traffic = {f"{trace.parent.name}/{trace.stem}": speed.read(trace) for trace in traces}
    traffic["generated"] = list(islice(topical(5, 10), 1_000 + speed.SAMPLE))
    print("| traffic | bridge | before, µs | now, µs | ratio |\n|---|---|---|---|---|")
    for name, requests in traffic.items():
        for bridge in (0, 1) if len(requests) >= 1_000 + speed.SAMPLE else ():
            rounds = []
            for _ in range(ROUNDS):
                sides = (speed.weaver_times(requests, bridge, kind) for kind in (earlier, Weaver))
                rounds.append(speed.in_turns(*(speed.after(1_000, side) for side in sides)))
            before, now = (median(map(median, side)) for side in zip(*rounds, strict=True))
            ratio = median(median(new) / median(old) for old, new in rounds)
            print(f"| {name} | {bridge} | {before:.1f} | {now:.1f} | {ratio:.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", help="such as the commit of the latest release")
    parser.add_argument("traces", nargs="*", type=Path, help="without any, only times are compared")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        tree = check_out(args.revision, folder := Path(name))
        compare_times(weaver_of(tree), args.traces)
        differing, total = differences(tree, args.traces, folder)
    print(f"\n{total - len(differing)} of {total} outputs are identical.", *differing, sep="\n")
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
