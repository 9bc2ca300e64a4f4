"""A search's trainings, and their journal."""

from dataclasses import dataclass

from moras.storage.journal import Journal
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


class SearchJournal(Journal[Candidate]):
    FILE, RESULT, REQUEST = "candidates.jsonl", Candidate, "genes"
