"""Saved plans: JSON files in runcast's home, named by all that a plan depends on."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from runcast.base.errors import RuncastError
from runcast.base.files.documents import check_format, read_json, validated
from runcast.base.files.home import home
from runcast.base.files.writing import StrPath, write_text
from runcast.hardware.host import describe_host
from runcast.placement.planning.decisions import PlacementReport
from runcast.placement.planning.problem import PlacementProblem, StagePlan

FORMAT, VERSION = "runcast-placement", 1
MAX_BYTES = 64 * 2**20
# Part of a plan's name: raise it when a backend may no longer take an operator that it used to.
_RULES_REVISION = 3


@dataclass(frozen=True, slots=True)
class SavedPlan:
    stages: StagePlan
    report: PlacementReport


def plan_path(problem: PlacementProblem) -> Path:
    """Weights are no part of the key: they do not change what is fastest, and a reused plan is checked again."""
    host = describe_host()
    graphs = [
        [
            capture.path,
            capture.graph.fingerprint,
            [(node.layer, problem.pins.get(node)) for node in capture.graph.nodes],
        ]
        for capture in problem.captures
    ]
    settings = [
        type(problem.model).__name__,
        len(problem.calls),
        problem.threads,
        problem.tolerance,
        problem.roster.descriptions,
    ]
    key = json.dumps(
        [_RULES_REVISION, graphs, settings, host.hardware_id, host.cpu.vector_instructions, dict(host.libraries)]
    )
    return home() / "plans" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def save_plan(path: StrPath, saved: SavedPlan) -> None:
    document = asdict(saved)
    del document["report"]["ranges"]  # they are raced anew
    write_text(path, json.dumps({"format": FORMAT, "version": VERSION, **document}, indent=1) + "\n")


def read_plan(path: StrPath) -> SavedPlan:
    document = read_json(path, max_bytes=MAX_BYTES)
    check_format(document, path, name=FORMAT, version=VERSION)
    return validated(SavedPlan, document, f"{path} is damaged")


def check_fits(plan: StagePlan, problem: PlacementProblem, path: StrPath) -> None:
    """Checks that a plan's stages cover each graph exactly, on backends that are here."""
    fits = len(plan) == len(problem.captures) and all(
        [*(stage.start for stage in stages), len(capture.graph.nodes)] == [0, *(stage.stop for stage in stages)]
        and all(stage.start < stage.stop and stage.backend in problem.roster.present for stage in stages)
        for capture, stages in zip(problem.captures, plan, strict=True)
        if stages
    )
    if not fits:
        raise RuncastError(f"{path} does not fit the model's graph.")
