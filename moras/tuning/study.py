"""A tuning's trials. The journal is the truth, and Optuna's studies are rebuilt from it.

Trial i is chosen, and pruned, by trials 0..i-lag alone. So a kill or a change of workers alters
no value.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

import optuna
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import URL

from fpbetter import Recipe
from fpbetter.methods.subnetworks import default_step_size
from fpbetter.runtime import derive_seed
from moras.errors import RunError, one_line
from moras.storage.journal import Journal

Params = dict[str, float]

STUDY_FILE, STUDY_NAME = "study.db", "moras"
RANDOM_TRIALS, MIN_TO_PRUNE_BY, HOPELESS_GAP = 4, 2, 0.03
STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}

optuna.logging.set_verbosity(optuna.logging.WARNING)


@dataclass(frozen=True)
class Trial:
    index: int
    params: Params
    state: str  # complete, pruned or failed
    value: float  # the best of `scores`
    scores: list[float]  # each epoch's validation accuracy under PGD-10; 0 if it was unfit
    seconds: float


def epochs_in_which_mu_acts(recipe: Recipe) -> float:
    """The temporal rule first compares the second epoch with the first."""
    return recipe.epochs * recipe.sampled_share - 2


def is_hopeless(scores: Sequence[float], epochs: int, earlier: Sequence[Trial]) -> bool:
    """From half time on, if it is well behind where the median complete trial stood."""
    done, complete = len(scores), [trial for trial in earlier if trial.state == "complete"]
    if not epochs / 2 <= done < epochs or len(complete) < MIN_TO_PRUNE_BY:
        return False
    return max(scores) < median(max(trial.scores[:done]) for trial in complete) - HOPELESS_GAP


class TrialJournal(Journal[Trial]):
    FILE, RESULT, REQUEST = "trials.jsonl", Trial, "params"


class Study(TrialJournal):
    def __init__(self, folder: Path, recipe: Recipe, names: Sequence[str]) -> None:
        super().__init__(folder)
        self.folder, self.seed = folder, recipe.seed
        defaults = asdict(recipe) | {"step_size": recipe.step_size or default_step_size(recipe)}
        self.default: Params = {name: defaults[name] for name in names}
        # A short training needs a larger mu to move p_min as far.
        max_mu = min(0.5, 1 / epochs_in_which_mu_acts(recipe))
        rates = (recipe.learning_rate / 4, recipe.learning_rate * 4)
        ranges = {
            "mu": (0, max_mu),
            "p_min": (0.2, 0.9),
            "step_size": (0.5, 2),
            "learning_rate": rates,
        }
        self.distributions: dict[str, BaseDistribution] = {
            name: FloatDistribution(
                min(value, *ranges[name]), max(value, *ranges[name]), log=name == "learning_rate"
            )
            for name, value in self.default.items()
        }

    def ask_next(self, earlier: Sequence[Trial]) -> None:
        """The first trial is the default."""
        index, params = len(self.asked), self.default
        if index:
            seed = derive_seed(self.seed, index)
            sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=seed)
            study = optuna.create_study(direction="maximize", sampler=sampler)
            study.add_trials(map(self._frozen, earlier))
            params = study.ask(self.distributions).params
        self.ask(params)

    def tell(self, result: Trial) -> None:
        super().tell(result)
        self.export()

    def export(self) -> None:
        """Brings the database for Optuna's own tools up to date."""
        path = self.folder / STUDY_FILE
        try:
            with suppress(Exception):  # a damaged file is made again
                if path.exists():
                    return self._add_missing(path)
            # A kill while the tables are made must not leave half of them.
            partial = path.with_name(f".{path.name}.partial")
            partial.unlink(missing_ok=True)
            self._add_missing(partial)
            partial.replace(path)
        except Exception as error:  # SQLAlchemy's and Optuna's, for a full disk
            raise RunError(
                f"cannot write {path} ({one_line(error)}); once that is put right, "
                "the same command continues"
            ) from None

    def _add_missing(self, path: Path) -> None:
        url = URL.create("sqlite", database=str(path)).render_as_string()
        storage = optuna.storages.RDBStorage(url)
        try:
            study = optuna.create_study(
                storage=storage, study_name=STUDY_NAME, direction="maximize", load_if_exists=True
            )
            index = len(study.get_trials(deepcopy=False))
            while index in self.results:
                study.add_trial(self._frozen(self.results[index]))
                index += 1
        finally:
            storage.remove_session()
            storage.engine.dispose()

    def _frozen(self, trial: Trial) -> FrozenTrial:
        return optuna.create_trial(
            state=STATES[trial.state],
            value=None if trial.state == "failed" else trial.value,
            params=trial.params,
            distributions=self.distributions,
            intermediate_values=dict(enumerate(trial.scores, 1)),
            user_attrs={"training_seconds": trial.seconds},
        )
