"""A training's settings as they were decided, with the source and the reason of each."""

import json
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

Values = dict[str, Any]
Source = Literal["you", "search", "preset", "default", "data", "machine", "time"]
Reason = tuple[Source, str]
DEFAULT: Reason = ("default", "the default")
YOU_GAVE_IT: Reason = ("you", "you gave it")

# The values that matter most, in the order of the table. A pair is for off and on.
MAIN: dict[str, str | tuple[str, str]] = {
    "epsilon": "ε = {:.4g}",
    "space": "the space {}",
    "channels": "{} channels",
    "image_size": "{} pixels",
    "stem_stride": "a stride of {}",
    "method": "the method {}",
    "train_images": "{:,} training images",
    "val_images": "{:,} validation images",
    "batch_size": "batches of {}",
    "budget": "{:,} trainings",
    "epochs": "{:,} epochs",
    "learning_rate": "a learning rate of {:g}",
    "flip": ("no mirroring", "mirroring"),
    "zoom": "crops of at least {:.0%} of a side",
    "test_images": "{:,} test images",
}


@dataclass(frozen=True)
class Decision:
    """run.json stores these fields. All values are spelled as in JSON."""

    presets: list[str]
    settings: Values
    reasons: dict[str, Reason] = field(default_factory=dict)
    overridden: Values = field(default_factory=dict)  # what moras would have taken, if not told
    network: dict[str, int] | None = None  # its channels and cells, within all limits
    facts: Values = field(default_factory=dict)  # what was measured for it

    @classmethod
    def stored_in(cls, record: Values) -> Self:
        return cls(**{each.name: record[each.name] for each in fields(cls)})

    def meant_by(self, given: Values) -> Values:
        """The settings that `given` stood for when this was decided."""
        return self.settings | self.overridden | given

    def changed(self, values: Values, reason: Reason = YOU_GAVE_IT) -> Self:
        new = {name: value for name, value in values.items() if self.settings.get(name) != value}
        usual = self.overridden | {n: self.settings.get(n) for n in new if n not in self.overridden}
        settings = self.settings | new
        overridden = {name: value for name, value in usual.items() if value != settings[name]}
        reasons = {n: reason if n in overridden else DEFAULT for n in new}
        return replace(
            self, settings=settings, overridden=overridden, reasons=self.reasons | reasons
        )

    def as_config(self) -> Values:
        """For settings.json. A new time budget or optimiser reopens some of the `chosen` values."""
        given = ("you", "search", "preset")
        chosen = [
            n for n, why in self.reasons.items() if why[0] not in given and why[1] != DEFAULT[1]
        ]
        return self.settings | ({"chosen": sorted(chosen)} if self.reasons else {})

    def rows(self) -> list[dict[str, str]]:
        values, rows = self.settings | (self.network or {}), []
        for name, form in MAIN.items():
            if (value := values.get(name)) is not None and name in self.reasons:
                text = form.format(value) if isinstance(form, str) else form[value]
                flag = f"--{name.replace('_', '-')}"
                rows.append({"value": text, "why": self.reasons[name][1], "flag": flag})
        return rows

    def lines(self, *, verbose: bool) -> list[str]:
        lines = [f"  {row['value']}: {row['why']} ({row['flag']})" for row in self.rows()]
        for name, value in self.settings.items() if verbose else ():
            lines.append(f"  {name} = {json.dumps(value)}")
            source, why = self.reasons.get(name, ("default", ""))
            lines += [f"      {source}: {why}"] if source != "default" else []
        return lines
