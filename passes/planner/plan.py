"""Choose the components to split. Greedy, linear in the graph, and the same on every rank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from torch.fx import Graph

from tpcompile.distributed import Axes
from tpcompile.distributed.layout import Cut, Layout, Pattern, VocabLayout, aligned_widths
from tpcompile.passes.ir.facts import input_of, shape, val
from tpcompile.passes.ir.graph import op_name
from tpcompile.passes.planner.assign import Refused, Units, assign, inner_products
from tpcompile.passes.planner.match import Matches, Product, match
from tpcompile.passes.rules import experts

Override = Literal["column", "row", "replicate"] | VocabLayout
Component = Sequence[Product]

#: A lone linear costs two collectives. It pays if both its sides are this wide, or if it is this much of the model.
_PAYING_WIDTH = 1024
_PAYING_SHARE = 0.2


@dataclass(frozen=True)
class Decision:
    """What the plan does with one weight over tp."""

    reason: str
    cut: Cut | None = None
    pattern: Pattern | None = None
    #: "column", "row", "vocabulary", "replicated", or "follows" for a weight that is split with the features it meets.
    role: str = "replicated"
    padded: tuple[int, ...] | None = None
    #: Whether dp ranks store whole experts of it.
    by_experts: bool = False
    #: Whether it is not split because an op needs all the features of its result.
    is_read_whole: bool = False
    #: Whether it is gathered and multiplied in float8.
    in_8_bits: bool = False
    #: The pp rank that stores it.
    stage: int = 0

    def layout(self, shape: Sequence[int], axes: Axes) -> Layout:
        block = tuple(shape) if self.in_8_bits else None
        fields = self.cut, self.padded, self.pattern, False, self.by_experts, block, self.stage
        return Layout(tuple(shape), axes, *fields)


def plan(
    graph: Graph, ranks: int, overrides: Mapping[str, Override] = {}, fixed: Mapping[str, Decision] = {}
) -> dict[str, Decision]:
    """Decide how each weight that the graph reads is split. Those in `fixed` were decided on an earlier graph."""
    matches = match(graph)
    overrides = {name: wish for name, wish in overrides.items() if name in matches.shapes and name not in fixed}
    forbidden = {name: Decision("overrides keep it whole") for name, wish in overrides.items() if wish == "replicate"}
    vocabularies = {name: wish for name, wish in overrides.items() if isinstance(wish, VocabLayout)}
    decisions = _Planner(matches, ranks, {**fixed, **forbidden}, vocabularies).run()
    forced = {
        name: _forced(name, wish, matches, ranks)
        for name, wish in overrides.items()
        if wish in ("column", "row") and decisions[name].role != wish
    }
    if forced:
        decisions = _Planner(matches, ranks, {**fixed, **forbidden, **forced}, vocabularies).run()
    return decisions


def adapters_in(graph: Graph) -> set[str]:
    """Return the names of LoRA's factors."""
    planner = _Planner(match(graph), 1, {}, {})
    for component in planner.matches.components:
        planner.is_adapter(component)
    return planner.adapters


def deal_experts(graph: Graph, decisions: Mapping[str, Decision], ranks: int) -> dict[str, Decision]:
    """Return the decisions that change if each of `ranks` dp ranks is to store whole experts."""
    dealt = {}
    for weight, *_ in filter(None, map(experts.stack_of, experts.grouped_products(graph))):
        name, count = input_of(weight).name, int(shape(weight)[0])
        if count < ranks:
            fits = max(size for size in range(1, count + 1) if ranks % size == 0)
            raise ValueError(
                f"expert_parallel=True needs an expert for each dp rank, but {name} has {count} for dp={ranks}. "
                f"Use dp={fits}, and {ranks // fits} times as many ranks along dp_replicate or tp. cp counts as dp."
            )
        # Ranks that share a part sum its gradient, which codes do not have.
        if (cut := decisions[name].cut) is None or (cut.dim and not (cut.is_shared and val(weight).itemsize > 1)):
            dealt[name] = replace(decisions[name], pattern=Pattern.EXPERTS, by_experts=True)
    return dealt


def _forced(name: str, role: Override, matches: Matches, ranks: int) -> Decision:
    sizes = matches.shapes[name]
    dims = [b.weight[1] for p in matches.products for b in p.bindings if b.weight[0] == name and b.role == "column"]
    out = dims[0] if dims else int(any(table == (name, 0) for table, _ in matches.tables))
    dim = out if role == "column" else int(out == 0)
    if dim >= len(sizes) or ranks == 1:
        return Decision("overrides split its layer by rows, so it is added once")
    if sizes[dim] < ranks:
        raise ValueError(f"overrides split {name} by {role}s, but it has {sizes[dim]} of them for tp={ranks}.")
    return Decision("overrides force the split", Cut.even(dim, sizes[dim], ranks), Pattern.LONE, str(role))


def _weights(component: Component, role: str) -> list[str]:
    return [binding.weight[0] for product in component for binding in product.bindings if binding.role == role]


def _passes(component: Component, what: str) -> bool:
    return any(what in product.passes for product in component)


def _loops(component: Component) -> bool:
    """Whether one of its starts lies downstream of one of its ends."""
    ends = sum({1 << number for product in component for number, _ in product.ends})
    return any(product.upstream & ends for product in component)


def _unit_of(component: Component, is_wide: bool) -> str:
    """Name a component's units. A wide one gives several features to the product that ends it."""
    if _passes(component, "attention") and not any(product.is_convolved for product in component):
        return "heads"
    features = "channels" if _passes(component, "attention") else "neurons"
    return f"groups of {features}" if is_wide else features


def _counted(units: Units, unit: str) -> str:
    """Say what one weight is cut into."""
    own, shared = f"{units.own} {unit}", f"{units.groups} {'KV heads' if unit == 'heads' else 'shared parts'}"
    if not units.own:
        return f"{shared} for {units.sharing} {unit}"
    return f"{own} and {shared}" if units.groups else own


class _Planner:
    def __init__(
        self, matches: Matches, ranks: int, fixed: Mapping[str, Decision], vocabularies: Mapping[str, VocabLayout]
    ) -> None:
        self.matches, self.ranks, self.vocabularies = matches, ranks, vocabularies
        self.decisions = {name: decision for name, decision in fixed.items() if name in matches.shapes}
        #: Why a weight has not been split so far.
        self.reasons: dict[str, str] = {}
        self.read_whole: set[str] = set()
        self.adapters: set[str] = set()

    def run(self) -> dict[str, Decision]:
        if self.ranks > 1:
            components = [c for c in self.matches.components if not self.is_adapter(c)]
            self._vocabulary([c for c in components if not any(product.ends for product in c)])
            for component in sorted(components, key=self._priority):
                try:
                    self._accept(component)
                except Refused as refusal:
                    self.reasons.update(dict.fromkeys(_weights(component, "column"), str(refusal)))
            self._lone_linears(components)
        default = "it is not a weight of a product that is split" if self.ranks > 1 else "tp is 1"
        uncut = (name for name in self.matches.quantized if self.matches.shapes[name][-2] == 1 and self.ranks > 1)
        self.reasons = dict.fromkeys(uncut, "its scale blocks cannot be cut") | self.reasons
        decisions = {}
        for name in self.matches.shapes:
            decision = self.decisions.get(name) or Decision(
                self.reasons.get(name, default), is_read_whole=name in self.read_whole
            )
            if name in self.adapters and decision.pattern is not Pattern.VOCABULARY:
                decision = Decision("an adapter follows its base layer", decision.cut, Pattern.LORA, decision.role)
            decisions[name] = decision
        return decisions

    def is_adapter(self, component: Component) -> bool:
        """Whether it is LoRA: two linears with a thin middle and nothing between, whose result is an addend."""
        first, *others = component
        ends = [self.matches.products[number] for number, _ in first.ends]
        width = len(first.ids)
        if others or first.passes or first.blocks or not ends or not all("add" in end.passes for end in ends):
            return False
        if width * width >= max(first.numel, *(end.numel for end in ends)):
            return False
        self.adapters.update(_weights([first, *ends], "column"))
        return True

    def _priority(self, component: Component) -> tuple[bool, bool, bool, int]:
        ends = {number for product in component for number, _ in product.ends}
        size = sum(product.numel for product in (*component, *(self.matches.products[number] for number in ends)))
        blocked = any(product.blocks for product in component)
        return _loops(component), _passes(component, "norm") and not _passes(component, "attention"), blocked, -size

    def _vocabulary(self, open_ended: Sequence[Component]) -> None:
        """Split the vocabulary: the table that the input indexes, heads of the same width, and a loss's classes."""
        shapes, tables = self.matches.shapes, self.matches.tables
        rows = {table: shapes[table[0]][table[1]] for table, _ in tables}
        indexed = [(source, rows[table]) for table, source in tables if source is not None]
        heads = [c for c in open_ended if len({len(product.ids) for product in c}) == 1]
        fused = {shapes[name][dim] for name, dim in self.matches.classes}
        widths = fused | {len(c[0].ids) for c in heads}
        sizes = {size for size in rows.values() if size in widths}
        if indexed and not sizes:
            sizes.add(max(size for source, size in indexed if source == min(indexed)[0]))
        sizes |= {len(c[0].ids) for c in heads if _passes(c, "loss") and len(c[0].ids) ** 2 >= c[0].numel}
        layouts = {size: VocabLayout(aligned_widths(size, self.ranks)) for size in sizes | fused if size >= self.ranks}
        for name, layout in self.vocabularies.items():
            if layout.size not in shapes[name][:2]:
                raise ValueError(f"overrides give {name}, of shape {shapes[name]}, a vocabulary of size {layout.size}.")
            layouts[layout.size] = layout
        bound = [b.weight for c in heads if len(c[0].ids) in layouts for product in c for b in product.bindings]
        coded = self.matches.quantized
        rows_of = {b.weight: len(p.ids) for c in heads for p in c for b in p.bindings if b.weight[0] in coded}
        straight = [table for table, source in tables if source is not None or rows[table] in widths]
        for name, dim in (*straight, *bound, *self.matches.classes, *((name, 0) for name in self.vocabularies)):
            size = rows_of.get((name, dim), shapes[name][dim])
            if size in layouts and (cut := self._stored(name, layouts[size].cut(dim))):
                layout = layouts[size]
                padded = layout.widths if dim == 0 and sum(layout.widths) > layout.size == cut.size else None
                reason = f"a vocabulary of {layout.size}"
                self.decisions.setdefault(name, Decision(reason, cut, Pattern.VOCABULARY, "vocabulary", padded))

    def _accept(self, component: Component) -> None:
        if not any(product.ends for product in component):
            blocks = [op for product in component for op, _ in product.blocks]
            self.read_whole.update(_weights(component, "column") if blocks else ())
            raise Refused(f"{blocks[0]} needs all its features" if blocks else "no later product ends its features")
        inner = {product.number for product in inner_products(component)}
        if _loops(component) and _passes([product for product in component if product.number not in inner], "norm"):
            raise Refused("it writes to the residual stream")
        assigned = assign(component, self.matches, self.ranks)
        cuts = {name: cut for name, (cut, _) in assigned.items()}
        clashes = [name for name, cut in cuts.items() if name in self.decisions and self.decisions[name].cut != cut]
        starts = set(_weights(component, "column"))
        if any(self.decisions[name].cut for name in clashes) or starts & set(cuts) <= set(clashes):
            raise Refused(f"{(clashes or sorted(starts))[0]} is laid out differently for another use")
        later = [self.matches.products[number] for product in component for number, _ in product.ends]
        for name in _weights(later, "column"):
            if name in self.decisions and self.decisions[name].pattern is Pattern.VOCABULARY:
                raise Refused(f"the vocabulary of {name} is split instead")
        pattern = Pattern.ATTENTION if _passes(component, "attention") else Pattern.MLP
        stacked = [name for name in starts if len(self.matches.shapes[name]) == 3 + (name in self.matches.quantized)]
        if pattern is Pattern.MLP and stacked and all(op_name(p.node) != "convolution" for p in component):
            pattern = Pattern.EXPERTS
        ends = {binding.weight for product in component for binding in product.bindings if binding.role == "row"}
        is_wide = any(cut.size > units.own for name, (cut, units) in assigned.items() if (name, cut.dim) in ends)
        unit = _unit_of(component, is_wide) + " in each expert" * (pattern is Pattern.EXPERTS)
        for name, (cut, units) in assigned.items():
            role = "row" if (name, cut.dim) in ends else "column" if name in starts else "follows"
            self.decisions.setdefault(name, Decision(_counted(units, unit), cut, pattern, role))
        for name in starts - set(cuts):
            self.decisions.setdefault(name, Decision("every rank needs all of it", pattern=pattern))

    def _lone_linears(self, components: Sequence[Component]) -> None:
        total = sum(product.numel for product in self.matches.products)
        nothing_else = not any(
            self.decisions[name].cut for name in _weights(self.matches.products, "column") if name in self.decisions
        )
        for component in components:
            # An op with no rule gathers its operand. The linear before it is still split, and the gather reported.
            # Not so where a rule would not help, because another op needs all the features, as a router's top-k does.
            ruleless = not _loops(component) and {ruled for p in component for _, ruled in p.blocks} == {False}
            for product in component:
                bindings, width = [b for b in product.bindings if b.role == "column"], len(product.ids)
                names = {binding.weight[0] for binding in bindings}
                pays = min(width, product.numel // width) >= _PAYING_WIDTH or product.numel >= _PAYING_SHARE * total
                if names & (self.decisions.keys() | self.adapters) or not (pays or nothing_else or ruleless):
                    continue
                cuts = {
                    b.weight[0]: self._stored(b.weight[0], Cut.even(b.weight[1], width, self.ranks)) for b in bindings
                }
                if width >= self.ranks and all(cuts.values()):
                    for name, cut in cuts.items():
                        pattern = Pattern.MLP if ruleless else Pattern.LONE
                        self.decisions[name] = Decision(
                            self.reasons.get(name, "it stands alone"), cut, pattern, "column"
                        )

    def _stored(self, name: str, cut: Cut) -> Cut | None:
        """Return a cut of features as one of this weight, if it is one. Several rows of a 4-bit weight may be one."""
        if (size := self.matches.shapes[name][cut.dim]) == cut.size:
            return cut
        if name not in self.matches.quantized or cut.dim or cut.size % size:
            return None
        coarse = Cut.from_mask(0, cut.mask.reshape(self.ranks, size, -1).max(2))
        return None if coarse.is_shared else coarse
