"""How the images are read: their pixels with the stem's stride, their split and their batches."""

import math

from fpbetter.images import batch_count
from moras.choosing import recipes
from moras.choosing.draft import Draft
from moras.choosing.facts import FEW_IMAGES, Facts, Training
from moras.data.reading import DEFAULT_SIDE
from moras.evaluation.teachers import PRETRAINED_SIDE
from moras.training.trial import STRIDED_SIDE
from search_spaces import Architecture
from search_spaces.catalog import has_one_size
from search_spaces.external import is_timm, timm_config

PHOTO_SIDE, SECONDS_FOR_PHOTOS = 64, 20
SHARP_SIDE, SECONDS_FOR_SHARP, SHARP_UP_TO = 128, 240, 1000
# The side of the first feature map: on a CPU for a genome and for other networks, and on a GPU.
GENOME_MAP, OTHER_MAP, GPU_MAP, MAX_STRIDE = 16, 24, 64, 4
MIN_VAL_IMAGES = 100
# Drawing mildly uneven classes equally often costs much accuracy, and hardly helps the rare ones.
UNEVEN_RATIO, DOMINANT_SHARE, EXTREME_RATIO = 1.5, 0.4, 10
MIN_STEPS_AN_EPOCH, MIN_BATCH, FEW_IMAGES_BATCH = 16, 16, 64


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
        side = (
            PHOTO_SIDE
            if recipes.undoes_pretraining(draft["norm"], draft["epsilon"])
            else PRETRAINED_SIDE
        )
        return side, "it suits a pretrained network at this epsilon"
    seconds, count = draft["time_budget"] or math.inf, f"{photos.count:,} photos"
    if seconds < SECONDS_FOR_PHOTOS or photos.count > FEW_IMAGES:
        return DEFAULT_SIDE, f"{count}, and no time for more pixels"
    # A genome's stem takes longer strides over more pixels. Other networks would only get slower.
    is_cheap = (not network or network.genes) and photos.count <= SHARP_UP_TO
    is_sharp = is_cheap and seconds >= SECONDS_FOR_SHARP and photos.side >= SHARP_SIDE
    return SHARP_SIDE if is_sharp else PHOTO_SIDE, f"{count}, and time for them"


def choose_images(draft: Draft, facts: Facts, network: Architecture | None) -> Training:
    if facts.is_own:
        draft.decide("data", "these are your own images", near_copies=True, split_version=2)
        draft.decide("data", "the files use no more", bit_depth=facts.bit_depth)
        if network and network.is_external and facts.takes_grey(network):
            draft.decide("default", "the network takes one channel", grey=True)
    if not draft.usual["image_size"] and (found := _working_size(draft, facts, network))[0]:
        draft.decide("data", found[1], image_size=found[0])
    most = facts.max_val_images(draft.settings())
    if facts.is_own and network and not facts.has_val_split:  # they only choose a checkpoint
        most = max(most // 2, min(most, MIN_VAL_IMAGES))
    if most < draft.usual["val_images"]:
        draft.decide("data", "no more can be spared", val_images=most)
    rest = facts.training(draft.settings(train_images=None)).count
    if rest <= (draft.usual["train_images"] or rest):
        draft.decide("data", "these are all the others", train_images=rest)
    train = facts.training(draft.settings())
    side, usual = min(train.shape[1:]), draft.usual["stem_stride"]
    if facts.is_own and side < STRIDED_SIDE:
        draft.decide("data", "the images are small", stem_stride=1)
    elif facts.is_own:  # a preset without a stride is for a GPU, which can afford larger maps
        on_a_cpu = OTHER_MAP if network and not network.genes else GENOME_MAP
        stride = min(MAX_STRIDE, max(usual, side // (on_a_cpu if usual > 1 else GPU_MAP)))
        draft.decide("data", f"it keeps {side} pixels cheap", stem_stride=stride)
    if facts.is_own:
        reason = f"the largest class is {train.imbalance:.1f} times the smallest"
        dominates = train.imbalance > UNEVEN_RATIO and train.largest_share > DOMINANT_SHARE
        draft.decide("data", reason, balance=dominates or train.imbalance > EXTREME_RATIO)
    return train


def choose_batch(draft: Draft, facts: Facts) -> None:
    train = facts.training(draft.settings(train_images=None))
    draft.rate_is_for = draft.usual["batch_size"]
    size = max(MIN_BATCH, train.count // MIN_STEPS_AN_EPOCH)
    size = min(size, FEW_IMAGES_BATCH) if train.are_few and "cpu" in draft.presets else size
    if size < draft.usual["batch_size"] and not draft.usual["fit_head"]:
        draft.decide(
            "data", f"an epoch then has {batch_count(train.count, size)} steps", batch_size=size
        )
