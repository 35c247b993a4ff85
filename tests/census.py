"""Every text, image and multimodal architecture of the installed transformers, shrunk by rule, against dense on tp=2.

python tests/census.py FILE [--files | --padded] [MODEL_TYPE[+media] ...]

It adds a line of JSON to FILE for each, skips those that FILE has, and prints what is not split with the reason.
Each is also loaded and exported, against transformers' own files. With --files that is all.
With --padded, each that reads text is compared on one rank instead, on padded rows that share a prefix.
"""

import copy
import inspect
import json
import resource
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import parity
import same_files
import shrunk
import torch
import torch.nn.functional as F
import transformers
import zoo
from ranks import Ranks

from tpcompile.runtime.call.model import runtime_of

MOST_PARAMETERS, MOST_INPUTS, MOST_BYTES, MOST_WORK = 30e6, 4e6, 10 * 2**30, 0.7


def _why_unfit(name):
    """Why the small dense model cannot serve for a comparison, if it cannot."""
    try:
        with torch.device("meta"):
            if shrunk.built(name).num_parameters() > MOST_PARAMETERS:
                return "it stays large"
        torch.manual_seed(0)
        model = parity.randomized(shrunk.built(name))
        batch = shrunk.batch(model, name)
        first, second = (model(**batch).loss for _ in range(2))
        second.backward()
        return None if torch.equal(first, second) else "its loss is random, or NaN"
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def _work_and_notes(mesh, name, dtype, rows, tolerance):
    dense, model = parity.pair(lambda: shrunk.built(name).to(dtype), mesh, strict=False)
    batch = shrunk.batch(dense, name, rows)
    if sum(each.numel() for each in batch.values()) > MOST_INPUTS:
        batch = shrunk.batch(dense, name)
    batch = {key: each.to(dtype) if each.is_floating_point() else each for key, each in batch.items()}
    return parity.compare_step(mesh, dense, model, batch, tolerance).work_share, [
        each.what for each in runtime_of(model).reported
    ]


def _why_no_files(name, folder):
    """Why transformers' own files cannot serve for a comparison, if they cannot."""
    try:
        with torch.device("meta"):
            if shrunk.built(name).num_parameters() > MOST_PARAMETERS:
                return "it stays large"
        (model := shrunk.built(name)).should_save_on_this_rank = lambda is_main: True
        model.save_pretrained(folder)
        _, report = type(model).from_pretrained(folder, output_loading_info=True)
        return f"transformers does not load {min(report['missing_keys'])} again" if report["missing_keys"] else None
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def _compare_files(mesh, name, folder):
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    transformers.logging.disable_progress_bar()
    with warnings.catch_warnings(action="ignore"):
        if why := _why_no_files(name, folder / str(mesh.get_rank())):
            return {"files": "none", "why not the same": why}
        torch.manual_seed(0)
        same_files.compare(mesh, parity.randomized(shrunk.built(name)), folder)
    return {"files": "same"}


def _compare(mesh, name):
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    with warnings.catch_warnings(action="ignore"):
        if why := _why_unfit(name):
            return {"outcome": "does not build", "why": why}
        try:
            work, notes = _work_and_notes(mesh, name, torch.float32, 2, 1e-3)
        except AssertionError:  # BatchNorm over two rows magnifies rounding, in MobileNetV2 by 10¹⁰
            try:
                work, notes = _work_and_notes(mesh, name, torch.float64, 8, 1e-6)
            except AssertionError as error:
                return {"outcome": "wrong", "why": str(error)}
    if name.endswith(shrunk.WITH_MEDIA):  # many read their images' sizes, which costs nothing unless it gathers
        notes = [note for note in notes if not note.startswith("A graph break")]
    if notes or work > MOST_WORK:
        return {"outcome": "right", "work": round(work, 2), "why": notes[0] if notes else "too little is split"}
    return {"outcome": "split", "work": round(work, 2)}


def _compare_padded(mesh, name):
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    with warnings.catch_warnings(action="ignore"):
        if why := _why_unfit(name):
            return {"outcome": "does not build", "why": why}
        dense, model = parity.pair(lambda: shrunk.built(name), mesh, strict=False)
        batch = shrunk.batch(dense, name)
        if not name.endswith(shrunk.WITH_MEDIA):
            batch = zoo.batch(rows=4, tokens=12)
            batch["input_ids"][1:3, :4] = batch["input_ids"][0, :4]
        else:
            for key, fill in ("input_ids", 3), ("attention_mask", 0), ("labels", -100):
                batch[key] = F.pad(batch[key], (0, 8), value=fill)
            batch |= {
                key: F.pad(each, (0, 8)) for key, each in batch.items() if key.endswith(("type_ids", "_input_ids"))
            }
        batch |= {"use_cache": False} if "use_cache" in inspect.signature(dense.forward).parameters else {}
        outputs = [each(**{key: copy.deepcopy(value) for key, value in batch.items()}) for each in (model, dense)]
        for each in outputs:
            each.loss.backward()
        parity.assert_close(*(each.loss.detach() for each in outputs), "loss", 1e-3)
        parity.assert_same_gradients(model, dense, 1e-3)
        parity.assert_close(*(each.logits.detach().nan_to_num() for each in outputs), "logits", 1e-3)
    note = parity.tokens_of(model)
    return {"outcome": "skips"} if parity.skips_tokens(model) else {"outcome": "right", "why": note or "no note"}


def take(ranks, path, names=(), only_files=False, is_padded=False):
    """Return the file's lines by architecture."""
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    results = {each["type"]: each for each in map(json.loads, lines)}
    for name in (each for each in names or shrunk.architectures() if each not in results):
        if is_padded and shrunk.architectures()[name] == "image":
            continue
        compare, shape = (_compare_padded, parity.ONE) if is_padded else (_compare, parity.TP2)
        try:
            result = {} if only_files else ranks.run(compare, shape, name)[0]
        except AssertionError as error:
            result = {"outcome": "fails", "why": str(error)[-5000:]}
        try:
            with tempfile.TemporaryDirectory() as folder:
                result |= {} if is_padded else ranks.run(_compare_files, parity.TP2, name, Path(folder))[0]
        except AssertionError as error:
            result |= {"files": "differ", "why not the same": str(error)[-5000:]}
        results[name] = {"type": name} | result
        with path.open("a", encoding="utf-8") as file:
            print(json.dumps(results[name]), file=file)
    return results


if __name__ == "__main__":
    import census  # so that the ranks find the functions by this name

    is_padded = "--padded" in sys.argv
    pool = Ranks(1 if is_padded else 2)
    names = [name for name in sys.argv[2:] if not name.startswith("--")]
    results = census.take(pool, Path(sys.argv[1]), names, "--files" in sys.argv, is_padded).values()
    pool.stop()
    counts = Counter()
    for field, reason in ("outcome", "why"), ("files", "why not the same"):
        for each in sorted((each for each in results if reason in each), key=lambda each: each[field]):
            print(f"{each['type']}: {field}: {each[field]}. {each[reason].strip().splitlines()[-1][:200]}")
        counts.update(f"{field}: {each[field]}" for each in results if field in each)
    print(dict(counts))
    sys.exit(bool(counts.keys() & {"outcome: wrong", "outcome: fails", "files: differ"}))
