"""The one place where settings get their values. Each step reads only those before it."""

import math

from fpbetter import Recipe
from fpbetter.images import batch_count
from fpbetter.methods import named_method
from fpbetter.training import epoch_sizes
from moras.choosing import budget, recipes
from moras.choosing.budget import MIN_BUDGET_FOR_HALVING, Share
from moras.choosing.draft import Draft
from moras.choosing.facts import Facts, Training
from moras.data.reading import DEFAULT_SIDE
from moras.errors import InputError, as_input_error
from moras.evaluation.teachers import PRETRAINED_SIDE
from moras.settings.decision import Decision
from moras.settings.declarations import Settings
from moras.settings.sources import Request, Values, section_of, under_norm
from moras.training.checks import check_settings
from moras.training.sizes import smallest_of
from moras.training.spec import method_for, recipe_of
from search_spaces import Architecture, find_space
from search_spaces.catalog import has_one_size
from search_spaces.external import is_timm, timm_config
from search_spaces.resnet import DEEP

BEST_SPACE = "resnet"  # whose default network a retraining without --arch gets
MIN_STEPS_AN_EPOCH, MIN_BATCH = 16, 16
MIN_SEARCH_STEPS, MIN_STEPS, FINE_TUNING_STEPS = 128, 640, 600
# Few validation images cannot tell many candidates apart.
IMAGES_A_CANDIDATE, MIN_CANDIDATES = 40, 16
UNEVEN_RATIO, MIN_STRIDED_SIDE, EPOCHS_THAT_OVERFIT = 1.5, 24, 10
EPOCHS_A_VALIDATION, EPOCHS_THAT_COLLAPSE = 8, 20
FEW_PHOTOS, PHOTO_SIDE, SECONDS_FOR_PHOTOS, PHOTO_STEPS, MAX_PHOTO_EPOCHS = (
    10_000,
    64,
    60,
    1500,
    200,
)
SHARP_SIDE, SECONDS_FOR_SHARP, NARROW_UP_TO, PHOTO_CHANNELS = 128, 240, 2000, 24
MAX_FINE_TUNING_EPSILON = 4 / 255
SHIFTS_FROM_EPOCH = {7: 1 / 32, 20: 1 / 16, 50: 1 / 8}  # as shares of an image's side


def choose(
    kind: type[Settings], asked: Request, facts: Facts, share: Share | None = None
) -> Decision:
    """It depends on its arguments alone. `share` is this stage's part of a run's time budget."""
    draft = Draft(kind, asked, recipes.complete_presets(asked.named, facts.dataset, facts.device))
    network = _recipe(draft, facts)
    is_search = network is None
    if draft["table"]:
        _rounds(draft)
        _waves(draft, workers=1)
        return draft.decision({})
    check_settings(draft.settings(), network, facts.device)
    if share and not is_search:
        draft.decide("time", "its share of the run's time", time_budget=share.seconds)
    train = _images(draft, facts, network)
    _batch(draft, facts)
    _augmentation(draft, facts, train)
    if draft.gave({"channels", "cells"}):
        draft.decide("you", "you gave a size", equal_cost=False)
    if network is None:
        _search(draft, facts, train, share)
    else:
        _retraining(draft, facts, train, network, share)
    _rate(draft)
    _against_overfitting(draft, facts, train)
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
    draft.start_from(recipes.PUBLISHED, "default", "the default")
    for name, row in recipes.preset_rows(draft.presets, draft.kind, stage, *words):
        source = "preset" if name in draft.request.presets else "default"
        draft.start_from(row, source, f"the preset {name} has it")  # type: ignore[arg-type]
    if (threat := under_norm(draft.usual, draft.given))["epsilon"] != draft.usual["epsilon"]:
        draft.decide("default", "the usual one for that norm", epsilon=threat["epsilon"])
    if method != values["method"]:
        draft.decide("default", "this network has no branches to skip", method=method)
    if (network and network.config) or "fine-tuning" in draft.presets:
        row = recipes.FINE_TUNING | (recipes.RELEARNING if _undoes_pretraining(draft) else {})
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


def _undoes_pretraining(draft: Draft) -> bool:
    """At so large an epsilon, little of a pretrained network's features is of use."""
    return bool(draft["norm"] == "linf" and draft["epsilon"] > MAX_FINE_TUNING_EPSILON)


def _working_size(draft: Draft, facts: Facts, network: Architecture | None) -> tuple[int, str]:
    """The side, or 0 for the images' own, and the reason."""
    # Models that are compared get one size, which suits the most demanding of them.
    others = [name for name in draft.request.rivals if has_one_size(name)]
    if rival := next(filter(is_timm, others), others[0] if others else None):
        network = facts.architecture(rival, "darts")
    if network and network.config and (side := timm_config(network)["side"]):
        return side, "the network takes no other size"
    if not (photos := facts.photos):
        return 0, ""
    if network and network.config:
        side = PHOTO_SIDE if _undoes_pretraining(draft) else PRETRAINED_SIDE
        return side, "it suits a pretrained network at this epsilon"
    seconds, count = draft["time_budget"] or math.inf, f"{photos.count:,} photos"
    if seconds < SECONDS_FOR_PHOTOS or photos.count > FEW_PHOTOS:
        return DEFAULT_SIDE, f"{count}, and no time for more pixels"
    # A genome's stem takes longer strides over more pixels. Other networks would only get slower.
    is_cheap = (not network or network.genes) and photos.count <= NARROW_UP_TO
    is_sharp = is_cheap and seconds >= SECONDS_FOR_SHARP and photos.side >= SHARP_SIDE
    return SHARP_SIDE if is_sharp else PHOTO_SIDE, f"{count}, and time for them"


def _images(draft: Draft, facts: Facts, network: Architecture | None) -> Training:
    """How they are read, the pixels with the stem's stride, and the split."""
    if facts.is_own:
        draft.decide("data", "these are your own images", near_copies=True)
        draft.decide("data", "the files use no more", bit_depth=facts.bit_depth)
    if not draft.usual["image_size"] and (found := _working_size(draft, facts, network))[0]:
        draft.decide("data", found[1], image_size=found[0])
    if (most := facts.max_val_images(draft.settings())) < draft.usual["val_images"]:
        draft.decide("data", "no more can be spared", val_images=most)
    rest = facts.training(draft.settings(train_images=None)).count
    if rest <= (draft.usual["train_images"] or rest):
        draft.decide("data", "these are all the others", train_images=rest)
    train = facts.training(draft.settings())
    side, usual = min(train.shape[1:]), draft.usual["stem_stride"]
    if facts.is_own and side < MIN_STRIDED_SIDE:
        draft.decide("data", "the images are small", stem_stride=1)
    elif facts.photos:  # a preset without a stride is for a GPU, which can afford larger maps
        stride = min(4, max(usual, side // (24 if usual > 1 else 64)))
        draft.decide("data", f"it keeps {side} pixels cheap", stem_stride=stride)
    if facts.is_own:
        reason = f"the largest class is {train.imbalance:.1f} times the smallest"
        draft.decide("data", reason, balance=bool(train.imbalance > UNEVEN_RATIO))
    return train


def _batch(draft: Draft, facts: Facts) -> None:
    train = facts.training(draft.settings(train_images=None))
    draft.rate_is_for = draft.usual["batch_size"]
    size = max(MIN_BATCH, train.count // MIN_STEPS_AN_EPOCH)
    if size < draft.usual["batch_size"] and not draft.usual["fit_head"]:
        draft.decide(
            "data", f"an epoch then has {batch_count(train.count, size)} steps", batch_size=size
        )


def _augmentation(draft: Draft, facts: Facts, train: Training) -> None:
    if facts.dataset in ("mnist", "svhn"):
        draft.decide("data", "mirroring changes a digit", flip=False)
    if facts.is_own and draft["flip"] and "flip" not in draft.given:
        flip = facts.may_be_mirrored(draft.settings())
        draft.decide("data", f"mirroring changes {'no' if flip else 'the'} class", flip=flip)
    # Where mirroring matters, as with text, a crop may change the class too.
    if facts.photos and train.count <= FEW_PHOTOS and draft["flip"] and draft.given.get("crop", 1):
        row: Values = {"zoom": 0.5, "turn": 17.0}
        if not draft.usual["fit_head"]:
            row |= {"jitter": 0.2} | (recipes.FEW_PHOTOS if draft["method"] == "fp-better+" else {})
        if train.count <= NARROW_UP_TO:  # a wider network only learns them by heart sooner
            row["channels"] = min(draft.usual["channels"], PHOTO_CHANNELS)
        draft.start_from(row, "data", "a network soon learns so few photos by heart")


def _usual_length(draft: Draft, facts: Facts, train: Training, fewest: int, of_photos: int) -> None:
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
        zoomed = min(MAX_PHOTO_EPOCHS, math.ceil(of_photos / steps)) * (draft.usual["zoom"] < 1)
        epochs = max(math.ceil(fewest / steps), zoomed)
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
    _usual_length(draft, facts, train, MIN_STEPS, PHOTO_STEPS)
    if section_of(draft.kind) == "retrain":
        _effort(draft, facts, network)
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
    fewest = MIN_SEARCH_STEPS if draft["rungs"] == 1 else MIN_STEPS
    _usual_length(draft, facts, train, fewest, MIN_STEPS)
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


def _against_overfitting(draft: Draft, facts: Facts, train: Training) -> None:
    """Shifts and noise slow a short training down, and keep a long one from overfitting."""
    epochs, side = draft["epochs"], min(train.shape[1:])
    reason, changes = f"it suits {epochs:,} epochs", Values()
    if epochs <= min(SHIFTS_FROM_EPOCH):
        changes |= {"zoom": 1.0, "turn": 0.0, "jitter": 0.0}
    if facts.is_own and epochs > EPOCHS_THAT_OVERFIT:
        changes["crop"] = True
    if draft["method"] == "fp-better+":
        if draft.usual["validations"] and not draft["time_budget"]:
            changes["validations"] = max(draft.usual["validations"], epochs // EPOCHS_A_VALIDATION)
        if side >= MIN_STRIDED_SIDE:  # a pixel is much of a smaller image
            shares = [share for start, share in SHIFTS_FROM_EPOCH.items() if epochs > start]
            changes["crop"] = bool(shares)
            changes |= {"shift": round(max(shares) * side)} if shares else {}
            if epochs > EPOCHS_THAT_COLLAPSE and not draft.usual["fit_head"]:
                changes["noise"] = None  # the method's own, which is wider
    draft.decide("time", reason, **changes | ({"crop": True} if draft.given.get("shift") else {}))
