"""A search's record of truth: genes when they are asked for, and results when they finish."""

from dataclasses import asdict, dataclass
from pathlib import Path

from moras.errors import InputError
from moras.storage.files import Lines
from search_spaces import Genes


@dataclass(frozen=True)
class Candidate:
    index: int
    genes: Genes
    status: str  # "ok", or why it is unfit or failed
    accuracy: dict[str, float]
    parameters: int | None
    seconds: float
    repeat: int = 0  # how many earlier candidates have these genes

    @property
    def fit(self) -> bool:
        return self.status == "ok"


class Journal:
    def __init__(self, folder: Path) -> None:
        # In this order, since a report reads them while a search adds to both.
        self._finished = Lines(folder / "candidates.jsonl")
        self._asked = Lines(folder / "asked.jsonl")
        try:
            self.results = {
                line["index"]: Candidate(**line | {"genes": tuple(line["genes"])})
                for line in self._finished.values
            }
            self.asked: list[Genes] = [tuple(line["genes"]) for line in self._asked.values]
        except (KeyError, TypeError) as error:
            raise InputError(f"the journal in {folder} is damaged: {error!r}") from None
        for index, candidate in self.results.items():
            if self.asked[index : index + 1] != [candidate.genes]:
                raise InputError(f"asked.jsonl in {folder} lacks the genes of candidate {index}")

    def ask(self, genes: Genes) -> None:
        self._asked.append({"index": len(self.asked), "genes": genes})
        self.asked.append(genes)

    def tell(self, candidate: Candidate) -> None:
        self._finished.append(asdict(candidate))
        self.results[candidate.index] = candidate

    def in_order(self) -> list[Candidate]:
        return [self.results[index] for index in sorted(self.results)]
