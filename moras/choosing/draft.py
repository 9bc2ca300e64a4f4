"""A decision while it is being made."""

from typing import Any

from moras.settings.decision import DEFAULT, YOU_GAVE_IT, Decision, Reason, Source
from moras.settings.declarations import Settings
from moras.settings.sources import Request, Values, as_json, checked


class Draft:
    """Reading a value gives the user's if there is one, so theirs is an input to every step."""

    def __init__(self, kind: type[Settings], request: Request, presets: list[str]) -> None:
        self.kind, self.request, self.presets = kind, request, presets
        self.given = request.spelled(kind)
        self.usual = kind().model_dump(mode="json")  # what it would be without the user
        self.reasons: dict[str, Reason] = dict.fromkeys(self.usual, DEFAULT)
        self.network: dict[str, int] | None = None
        self.rate_is_for = 0  # the batch size that the recipe's learning rate suits
        self._decided: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        """None for a setting that this command lacks."""
        return self.given.get(name, self.usual.get(name))

    def gave(self, names: set[str]) -> bool:
        return bool(names & self.given.keys())

    def start_from(self, values: Values, source: Source, reason: str) -> None:
        """A recipe's row, which later rows and steps may refine."""
        values = {name: value for name, value in values.items() if name in self.usual}
        assert not self._decided & values.keys(), "a value is decided once"
        self.usual |= as_json(self.kind, values)
        self.reasons |= dict.fromkeys(values, (source, reason))

    def decide(self, source: Source, reason: str, **values: Any) -> None:
        self.start_from(values, source, reason)
        self._decided |= values.keys()

    def settings(self, **changes: Any) -> Any:
        """As they stand, for measuring something."""
        return checked(self.kind, self.usual | self.given | changes)

    def decision(self, facts: Values) -> Decision:
        overridden = {n: self.usual[n] for n, value in self.given.items() if value != self.usual[n]}
        reasons = self.reasons | dict.fromkeys(self.given, YOU_GAVE_IT)
        repeated = self.request.chosen & self.given.keys()
        reasons |= dict.fromkeys(sorted(repeated), ("default", "as in the settings that you gave"))
        reasons |= dict.fromkeys(self.request.inherited, ("search", "as in the finalist's search"))
        if self.network and self.network["channels"] != self["channels"]:
            limited = any(self[f"max_{n}"] for n in ("parameters", "flops", "latency", "channels"))
            change = "within the limits" if limited else "at the cost of the default network"
            reasons["channels"] = (reasons["channels"][0], f"{self['channels']}, {change}")
        return Decision(
            self.presets, self.usual | self.given, reasons, overridden, self.network, facts
        )
