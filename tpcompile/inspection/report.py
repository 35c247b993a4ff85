"""The report that `explain` returns."""

import dataclasses
import json
from html import escape

from tpcompile.inspection import page, terminal
from tpcompile.inspection.facts import Facts


class Report(Facts):
    """What the compiler does with a model, on one rank. Print it, or use `html()` and `json()`."""

    def text(self, *, full: bool = False, backward: bool = False) -> str:
        return terminal.plain(self, full, backward)

    def html(self) -> str:
        """Return one page that needs no network."""
        return page.render(self)

    def json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=1)

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        """Show the page in a frame, so that a notebook's own styles and scripts do not mix with it."""
        return f'<iframe srcdoc="{escape(self.html())}" style="width:100%;height:720px;border:0"></iframe>'
