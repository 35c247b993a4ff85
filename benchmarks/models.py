"""Print the table of docs/reference/models.md: how the test suite's tiny models are split on tp=2.

python benchmarks/models.py
"""

import sys
from collections import Counter
from pathlib import Path

import tpcompile

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import zoo


def per_block(report: tpcompile.Report, activation_bytes: set[int]) -> str:
    """Activation-sized all-reduces forward + backward, and other collectives, for each kind of block."""
    kinds = []
    for section in (section for section in report.sections if any(map(str.isdigit, section.title))):
        sent = [each for row in section.rows if row.after for each in row.after.collectives]
        large = Counter(each.phase for each in sent if each.bytes in activation_bytes)
        small = len(sent) - large.total()
        kinds += [f"{large['forward']} + {large['backward']}" + (f", {small} small" if small else "")] * bool(sent)
    return "; ".join(dict.fromkeys(kinds))


print("| Model | Matrix work per rank | All-reduces per block | Gathered |\n|---|---|---|---|")
for name in zoo.MODELS:
    report = tpcompile.explain(zoo.build(name), tp=2, example_inputs=zoo.batch(name))
    reduces = [each.bytes for each in report.collectives if (each.phase, each.kind) == ("forward", "all-reduce")]
    activations = {size for size in reduces if size >= max(reduces) // 2}
    gathered = sum(finding.what.startswith("Gathered") for finding in report.findings)
    share = report.work.rank / report.work.dense
    print(f"| {name} | {share:.2f} | {per_block(report, activations)} | {gathered or 'nothing'} |")
