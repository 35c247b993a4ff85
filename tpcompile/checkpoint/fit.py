"""Whether stored tensors fit a model."""

from __future__ import annotations

from tpcompile.distributed.context import listed


def require_same_tensors(where: str, missing: list[str], extra: list[str], misshapen: list[str]) -> None:
    problems = {"Missing": missing, "Not in the model": extra, "Of another shape": misshapen}
    if any(problems.values()):
        details = " ".join(f"{what}: {listed(names)}." for what, names in problems.items() if names)
        raise ValueError(f"The tensors in {where} do not fit the model, which is unchanged. {details}")
