"""What earlier releases stored, brought into today's form. No other file knows how they differed.

They also stored the arguments of the process that made a file, which may be another program's. Nothing reads those,
and `scrub` takes them out of the files.
"""

import json
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from robench.core.commands import Call
from robench.core.condition import FLAVOR_NAMES, STOP_EARLY, Condition
from robench.core.data_names import read_named_sets
from robench.core.errors import RobenchError
from robench.core.files import atomic, write_bytes, write_text
from robench.core.hashing import digest
from robench.core.model_spec import ModelSpec, is_blue_first
from robench.core.places import Places
from robench.core.threat import exact_eps
from robench.core.workspace import Workspace
from robench.core.zoo import has_budget, split_method
from robench.results.inputs import file_digest
from robench.results.measurement import measurement_of
from robench.results.metadata import METADATA_KEY, DataState, Details, Identity
from robench.results.provenance import narrowed, portable
from robench.results.trainings import WEIGHTS_FILE, describe_weights

# How many times epsilon the steps of each attack must add up to. The first release let them fall short.
REACH = {"bim": 1, "mifgsm": 1, "tpgd": 1, "eotpgd": 1.75, "pgd": 1.75, "pgdl2": 1.75, "rfgsm": 1.75}


def upgraded(content: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata of a result, with the fields that it was stored without."""
    lacking: dict[str, Any] = {"fresh_draws": False}
    condition = content["identity"]["condition"]
    if condition["kind"] == "attack" and "code" not in condition["settings"]:  # a plug-in's norm is unknown
        lacking["norm"] = "l2" if condition["name"] == "pgdl2" else "linf"
    # Of images that were no files, the crop is left unsaid, though a Dataset or a Parquet file may have held pictures.
    packed = any(each["role"] == "images" and not each["members"] for each in content.get("inputs", ()))
    sample = {"arrays": packed or not content["provenance"].get("data")} | content["identity"]["sample"]
    return lacking | dict(content) | {"identity": content["identity"] | {"sample": sample}}


def classes_from(columns: Mapping[str, np.ndarray]) -> np.ndarray:
    """For a result without the column `class`. It is in the ids of files, or else known only as an output's number."""
    ids = columns["image"]
    return np.array([name.partition("/")[0] for name in ids]) if "/" in ids[0] else columns["label"].astype(str)


def without_private_paths(identity: Identity, details: Details, places: Places) -> tuple[Identity, Details]:
    """Models and data were named by absolute paths. The identity keeps its key, by which its file is found."""
    condition = identity.condition
    model = replace(identity.model, model=places.shareable(identity.model.model))
    if isinstance(source := condition.settings.get("source"), str) and "source_digest" in condition.settings:
        short = places.shareable(source)
        settings = {**condition.settings, "source": short}
        condition = replace(condition, settings=settings, changes=condition.changes.replace(source, short))
    if (shown := replace(identity, model=model, condition=condition)) != identity:
        vars(shown)["key"] = identity.key
        identity = shown
    made = replace(details.provenance, data=details.provenance.data and places.shareable(details.provenance.data))
    return identity, replace(details, spec=details.spec and details.spec.with_paths(places.shareable), provenance=made)


def data_has_changed(state: DataState | None, digest_of: Callable[[tuple[str, ...]], str]) -> bool:
    """For a result without `inputs`, which has one digest of all its data's `paths`."""
    if not state or not state.paths or not all(map(os.path.exists, state.paths)):
        return False
    return digest_of(state.paths) != state.files


def known_fault(identity: Identity, details: Details) -> str | None:
    """Why a result is known to be wrong. It still opens, but no table uses it."""
    condition, settings = identity.condition, identity.condition.settings
    if measurement_of(condition.kind).adversarial and "random outputs" in details.flags and not details.fresh_draws:
        return "the random model was scored on draws that its attack had seen"
    if details.replay is None and (misread := _how_the_model_was_misread(identity, details)):
        return misread
    changed = set(_overridden(condition)) if condition.kind == "attack" and condition.name in REACH else set()
    if not changed & {"eps", "steps"} or "alpha" in changed:
        return None
    is_iterative = settings["steps"] > 1 or "steps" in changed
    falls_short = settings["alpha"] * settings["steps"] < REACH[condition.name] * settings["eps"] * (1 - 1e-6)
    return "its steps were too small to reach the bound" if is_iterative and falls_short else None


def _how_the_model_was_misread(identity: Identity, details: Details) -> str | None:
    """For a result from before replays, as far as it shows."""
    preprocessing, pattern = identity.preprocessing, details.model_fingerprint
    if any(each.place.lower().endswith((".onnx", ".pt2")) for each in details.inputs if each.role == "weights"):
        if "non-finite logits" in details.flags:
            return "the file's log-probabilities may have been taken for probabilities"
        if 1 in preprocessing["size"]:
            return "the file's flat input was taken for a picture one pixel wide"
    if not details.provenance.request and is_blue_first(preprocessing.get("mean", ()), preprocessing.get("std", ())):
        return "its means are those of a model that reads BGR, and it got RGB"
    # A black box has three numbers there. The first is this large only where it gave probabilities of exactly 0.
    has_zeros = pattern is not None and len(pattern.responses) == 3 and pattern.responses[0] > math.log(700)
    if identity.condition.name == "square" and has_zeros and not details.flags:
        return "the model's scores may have been too coarse to guide Square"
    return None


def request_of(identity: Identity, details: Details, places: Places) -> Call:
    """The stored request or, for a result without one, the least that measures it again."""
    if details.provenance.request:
        return details.provenance.request
    sample, model, settings = identity.sample, identity.model, identity.condition.settings
    asked = sample.count + sample.skipped
    call = _call_for(identity.condition).given(
        limit=asked if asked < sample.available or sample.data == "demo" else None,  # which has a default of its own
        eval_seed=identity.seed or None,
        precision=None if identity.precision == "fp32" else identity.precision,
        batch_size=identity.batch_size,
        restrict_classes=identity.restricted,
        skip_unreadable=bool(sample.skipped),
    )
    if "code" in settings or settings.get("attacks") or settings.get("sources"):
        return replace(call, obstacle="the release that made it did not store its plug-ins, attacks or other models.")
    spec = details.spec or (ModelSpec(model.name) if model.trained_on else None)
    if spec is None:
        return replace(call, obstacle="the release that made it did not store where its model came from.")
    return portable(narrowed(call, spec, details.provenance.data), places)


def _call_for(condition: Condition) -> Call:
    settings = condition.settings
    if condition.kind == "attack":
        changed = {name: settings.get(name, settings.get(f"{name}_iter")) for name in _overridden(condition)}
        changed |= {name: exact_eps(float(changed[name])) for name in ("eps", "alpha") if name in changed}
        switches = {name: settings.get(name) for name in ("targeted", STOP_EARLY)}
        source = settings.get("source")
        return Call.of("attack", condition.name, preset=condition.variant, **changed, **switches, transfer_from=source)
    if condition.kind == "corruption":  # any corruption brings the uncorrupted crop with it
        name, severity = (condition.name, condition.severity) if condition.severity else ("brightness", 1)
        flavor = condition.variant if condition.variant in FLAVOR_NAMES else None
        return Call.of("corrupt", name, severities=[severity], flavor=flavor)
    if condition.kind == "audit" and settings["norm"] == "patch":
        return Call.of("audit", patch=int(settings["eps"]), fast=settings.get("fast"))
    if condition.kind == "audit":
        return Call.of("audit", norm=settings["norm"], eps=exact_eps(float(settings["eps"])), fast=settings.get("fast"))
    return Call.of(measurement_of(condition.kind).name, **settings)


def _overridden(attack: Condition) -> list[str]:
    """The names of the settings that depart from the preset, which only its label tells."""
    without_source = attack.changes.removesuffix(f"from {attack.settings.get('source')}")
    return [word.partition("=")[0] for word in without_source.split() if "=" in word]


def training_request(folder: Path, places: Places) -> Call | None:
    """The request of the run in `folder`, from its weights. None if they are not here."""
    if not (folder / WEIGHTS_FILE).exists() or not (stored := describe_weights(folder / WEIGHTS_FILE)):
        return None
    if stored.request:
        return stored.request
    run = stored.run
    call = Call.of(
        "train",
        stored.factory_from(folder) if stored.code else run.model,
        name=split_method(run.model)[0] if stored.code else None,
        budget=run.budget if has_budget(run.model) else None,
        tinted=run.tinted,
        seed=run.seed or None,
        data=stored.data,
        recipe=stored.recipe,
        precision=stored.precision,
        skip_unreadable=bool(stored.skipped),
    )
    if stored.init:
        return replace(call, obstacle=f"the release that trained {run} did not store which weights it started from.")
    return portable(call, places)


def scrub(workspace: Workspace) -> list[Path]:
    """Take the arguments of the processes that made them out of the workspace's files. Return those that had some."""
    sets = [workspace.places().path_of(entry.path) for entry in read_named_sets(workspace).sets.values()]
    manifests = {folder / "manifest.json" for folder in (*sets, *workspace.datasets.glob("*/"))}
    weights = [
        path for kind in ("runs", "weights") for path in workspace.root.glob(f"model_zoo/{kind}/**/*.safetensors")
    ]
    scrubbed, digests = [], {}
    for path in filter(Path.is_file, sorted({*manifests, *weights})):
        before = path.read_bytes()
        if (after := _blanked(before, path)) != before:
            old = digest([file_digest(path)])
            write_bytes(path, after)
            digests[old] = digest([file_digest(path)])
            scrubbed.append(path)

    def with_new_digests(text: str) -> str:
        """Results know their files by content. Those are still the same weights and images."""
        return re.sub(r'(?<="digest": ")\w+', lambda found: digests.get(found[0], found[0]), text)

    for path in workspace.results.glob("*/uses.json"):
        write_text(path, with_new_digests(path.read_text()))
    for path in sorted(workspace.results.rglob("[!.]*")):
        if path.suffix in (".parquet", ".outdated", ".piece") and _scrub_table(path, with_new_digests):
            scrubbed.append(path)
    return scrubbed


def _blanked(content: bytes, path: Path) -> bytes:
    """A manifest or a file of weights without the arguments. It keeps its length, and every tensor its place."""
    start, end = (8, 8 + int.from_bytes(content[:8], "little")) if path.suffix == ".safetensors" else (0, len(content))
    try:
        outer = json.loads(content[start:end])
        inner = json.loads(outer["__metadata__"]["robench"]) if start else outer
        del inner["provenance"]["command"]
    except (KeyError, TypeError, ValueError):  # it has none, or is not robench's
        return content
    if start:
        outer["__metadata__"]["robench"] = json.dumps(inner)
    text = json.dumps(outer, separators=(",", ":")) if start else json.dumps(outer, indent=1)
    return content[:start] + text.encode().ljust(end - start) + content[end:]


def _scrub_table(path: Path, edit: Callable[[str], str]) -> bool:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            table = file.read()
    except (pa.ArrowException, OSError) as error:
        raise RobenchError(f"{path} is damaged, and may hold arguments. Delete it, and repeat the command.") from error
    if not (text := (table.schema.metadata or {}).get(METADATA_KEY, b"").decode()):
        return False
    content = json.loads(edit(text))
    content.get("provenance", {}).pop("command", None)
    if content == json.loads(text):
        return False
    with atomic(path) as temporary:
        table = table.replace_schema_metadata({METADATA_KEY: json.dumps(content)})
        pq.write_table(table, temporary, compression="zstd", write_page_checksum=True)
    return True
