"""The one place where settings get their values. Each step reads only those before it."""

import math

from fpbetter import Recipe
from fpbetter.images import batch_count
from fpbetter.methods import named_method
from fpbetter.training import epoch_sizes
from moras.choosing import budget, recipes
from moras.choosing.augmentation import choose_augmentation, has_few_steps, suit_to_length
from moras.choosing.budget import MIN_BUDGET_FOR_HALVING, Share
from moras.choosing.draft import Draft
from moras.choosing.facts import Facts, Training
from moras.choosing.images import choose_batch, choose_images
from moras.errors import InputError, as_input_error
from moras.settings.decision import DEFAULT, Decision
from moras.settings.declarations import Settings
from moras.settings.sources import Request, section_of, under_norm
from moras.training.checks import check_settings
from moras.training.sizes import NO_LIMITS, smallest_of
from moras.training.spec import method_for, recipe_of
from search_spaces import Architecture, find_space
from search_spaces.resnet import DEEP

BEST_SPACE = "resnet"  # whose default network a retraining without --arch gets
MIN_SEARCH_STEPS, STEPS_OF_OWN, FINE_TUNING_STEPS = 128, 640, 600
STEPS_OF_FEW, MAX_EPOCHS_OF_FEW = 1800, 90
# Few validation images cannot tell many candidates apart.
IMAGES_A_CANDIDATE, MIN_CANDIDATES = 40, 16


def choose(
    kind: type[Settings], asked: Request, facts: Facts, share: Share | None = None
) -> Decision:
    """It depends on its arguments alone. `share` is this stage's part of a run's time budget."""
    draft = Draft(kind, asked, recipes.complete_presets(asked.named, facts.dataset, facts.device))
    network = _recipe(draft, facts)
    if draft["table"]:
        _rounds(draft)
        _waves(draft, workers=1)
        return draft.decision({})
    check_settings(draft.settings(), network, facts.device)
    if share and network:
        draft.decide("time", "its share of the run's time", time_budget=share.seconds)
    train = choose_images(draft, facts, network)
    _few_images(draft, train)
    choose_batch(draft, facts)
    facts.check(draft.settings(), network or smallest_of(draft["space"]), asked.own)
    choose_augmentation(draft, facts, train)
    if draft.gave({"channels", "cells"}):
        draft.decide("you", "you gave a size", equal_cost=False)
    if network is None:
        _search(draft, facts, train, share)
    else:
        _retraining(draft, facts, train, network, share)
    _rate(draft)
    suit_to_length(draft, facts, train)
    return draft.decision(facts.measured)


def _recipe(draft: Draft, facts: Facts) -> Architecture | None:
    """The network, the method, and the presets' values for them. A search has no network."""
    stage = section_of(draft.kind)
    for name, (value, reason) in draft.request.defaults.items():
        draft.start_from({name: value}, "default", reason)
    if stage != "search":
        _default_network(draft)
    network = facts.architecture(draft["arch"], draft["space"])
    values = recipes.starting_values(draft.presets, draft.kind, stage) | draft.given
    method = draft.given.get("method") or method_for(network, values["method"])
    words = [method]
    has_cells = draft["space"] == "darts" and (network is None or network.genes)
    if draft["space"] == "resnet" or (has_cells and values["skeleton"] == "dense"):
        words += ["trunk", "dense" if has_cells else "resnet"]
    draft.start_from(recipes.PUBLISHED, *DEFAULT)
    for name, row in recipes.preset_rows(draft.presets, draft.kind, stage, *words):
        source = "preset" if name in draft.request.presets else "default"
        draft.start_from(row, source, f"the preset {name} has it")  # type: ignore[arg-type]
    if (threat := under_norm(draft.usual, draft.given))["epsilon"] != draft.usual["epsilon"]:
        draft.decide("default", "the usual one for that norm", epsilon=threat["epsilon"])
    if method != values["method"]:
        draft.decide("default", "this network has no branches to skip", method=method)
    if (network and network.config) or "fine-tuning" in draft.presets:
        relearns = recipes.undoes_pretraining(draft["norm"], draft["epsilon"])
        row = recipes.FINE_TUNING | (recipes.RELEARNING if relearns else {})
        draft.start_from(row, "default", "it suits a pretrained network")
    with as_input_error():
        draft.start_from(dict(named_method(method).advised), "default", f"it suits {method}")
    return network


def _default_network(draft: Draft) -> None:
    space = draft["space"] if "space" in draft.given else BEST_SPACE
    with as_input_error():
        genes = DEEP if space == "resnet" and "gpu" in draft.presets else find_space(space).default
    if not genes and not draft["arch"]:
        raise InputError(f"the space {space} has no default network; give --arch")
    text = genes and str(Architecture(genes))
    draft.decide("default", "it has the best network that we know", space=BEST_SPACE, arch=text)


def _few_images(draft: Draft, train: Training) -> None:
    if not train.are_few or draft.usual["fit_head"] or not {"cpu", "gpu"} & {*draft.presets}:
        return
    row = {name: min(draft.usual[name], most) for name, most in recipes.FEW_IMAGES_SIZES.items()}
    row |= recipes.FOR_FEW_IMAGES if draft["method"] == "fp-better+" else {}
    draft.start_from(row, "data", "a network soon learns so few images by heart")


def _usual_length(draft: Draft, facts: Facts, train: Training, fewest: int, of_few: int) -> None:
    """At least so many steps, since a preset's epochs are for many images."""
    steps, epochs = batch_count(train.count, draft["batch_size"]), draft.usual["epochs"]
    if facts.is_own:
        source = max(draft.usual["transfer_epochs"], math.ceil(MIN_SEARCH_STEPS / steps))
        draft.decide("data", f"they give {source * steps:,} steps", transfer_epochs=source)
    if draft["method"] == "linear-probe":
        return
    if draft.usual["fit_head"]:
        epochs = math.ceil(FINE_TUNING_STEPS / steps)
    elif facts.is_own:
        few = min(MAX_EPOCHS_OF_FEW, math.ceil(of_few / steps)) if train.are_few else 0
        epochs = max(math.ceil(fewest / steps), few)
    if epochs > draft.usual["epochs"]:
        draft.start_from({"epochs": epochs}, "data", f"they give {epochs * steps:,} steps")


def _epochs_of_steps(draft: Draft, train: Training) -> None:
    if draft["steps"]:
        _, epochs = epoch_sizes(recipe_of(draft.settings()), train.count)
        if draft.given.get("epochs", epochs) != epochs:
            raise InputError("give --steps or --epochs, not both")
        source, reason = draft.reasons["steps"]
        reason = f"they make {draft['steps']:,} steps" + f", since {reason}" * (source == "time")
        draft.decide(source, reason, epochs=epochs)


def _retraining(
    draft: Draft, facts: Facts, train: Training, network: Architecture, share: Share | None
) -> None:
    """The width, the evaluation's effort and the length."""
    _usual_length(draft, facts, train, STEPS_OF_OWN, STEPS_OF_FEW)
    if section_of(draft.kind) == "retrain":
        _effort(draft, facts, network)
    if any(draft[name] for name in NO_LIMITS):
        draft.decide("you", "the layers before it need the room", hidden_units=0)
    elif has_few_steps(draft, train):
        draft.decide("you", "it would only slow so short a training down", hidden_units=0)
    if draft["time_budget"] and not (draft["steps"] and draft.gave({"channels"})):
        spec = budget.fit_retraining(draft, facts, train, network, share)
    else:
        spec = facts.network(draft.settings(), network)
    if draft["max_latency"]:
        draft.decide("machine", "it meets the latency", max_channels=spec.blueprint.channels)
    if network.genes:
        draft.network = {"channels": spec.blueprint.channels, "cells": spec.blueprint.cells}
    else:
        del draft.reasons["channels"], draft.reasons["stem_stride"]  # which it may not have
    _epochs_of_steps(draft, train)
    if "lag" in draft.usual:
        workers = facts.estimator(draft.settings(), spec, draft["budget"]).allocation.workers
        draft.decide("machine", "there are that many workers", lag=workers)


def _effort(draft: Draft, facts: Facts, network: Architecture) -> None:
    draft.start_from(draft.request.effort(), "you", "you gave --test-images")
    if network.config and facts.device == "cpu":
        quick = {"attacks": ["pgd-10", "margin"], "checks": False}
        draft.start_from(quick, "machine", "the rest would take hours on a CPU")
    images = facts.test_images(draft.settings())
    for name in ("test_images", "autoattack_images"):
        if (draft.usual[name] or 0) > images:
            draft.start_from({name: None}, "data", "it takes all that there are")


def _search(draft: Draft, facts: Facts, train: Training, share: Share | None) -> None:
    """The number of trainings, their rounds and their length."""
    if facts.is_own and (most := train.count // IMAGES_A_CANDIDATE) < draft.usual["budget"]:
        most = min(draft.usual["budget"], max(MIN_CANDIDATES, most))
        draft.start_from({"budget": most}, "data", "so few images cannot tell more apart")
    _rounds(draft)
    fewest = MIN_SEARCH_STEPS if draft["rungs"] == 1 else STEPS_OF_OWN
    _usual_length(draft, facts, train, fewest, STEPS_OF_OWN)
    spec = facts.work(draft.settings()).new_spec(smallest_of(draft["space"]))
    if draft["time_budget"] and not draft.request.is_repeat:
        budget.fit_search(draft, facts, train, spec, share)
    _epochs_of_steps(draft, train)
    _waves(
        draft, facts.estimator(draft.settings(), spec, draft.settings().at_once).allocation.workers
    )


def _rounds(draft: Draft) -> None:
    is_small = draft.given.get("budget", MIN_BUDGET_FOR_HALVING) < MIN_BUDGET_FOR_HALVING
    if is_small or draft.given.get("repeat_share") or draft["table"]:
        draft.decide("you", "halving does not suit what you gave", rungs=1)


def _waves(draft: Draft, workers: int) -> None:
    for name, value in draft.settings().defaults(workers).items():
        if not draft.usual[name]:
            draft.decide("machine", "it suits the strategy and the workers", **{name: value})


def _rate(draft: Draft) -> None:
    """With its optimiser, and for the batch."""
    own = Recipe(draft["method"], optimizer=draft.usual["optimizer"]).resolved.optimizer
    optimizer, rate = draft["optimizer"] or own, draft.usual["learning_rate"]
    if optimizer != own:
        rates = recipes.RATES | (recipes.FINE_TUNING_RATES if draft.usual["fit_head"] else {})
        rate = rates[str(optimizer)]
    # These take steps of one size, however noisy a small batch makes their direction.
    if optimizer != "sgd":
        rate = float(f"{rate * (draft['batch_size'] / draft.rate_is_for) ** (1 / 3):.3g}")
    if rate != draft.usual["learning_rate"]:
        reason = f"it suits {optimizer} with batches of {draft['batch_size']}"
        draft.decide("default", reason, learning_rate=rate)
