"""Models from elsewhere, as people write them, and the images that they are scored on."""

import copy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import coloured_images, write_class_folders
from PIL import Image
from torch import nn
from torch.nn.utils import prune

import moras
from fpbetter import outcomes
from moras.evaluation.adapter import Adapter, find_quirks

QUICK = {"attacks": "pgd-10", "checks": False, "device": "cpu", "workers": 1}
PIXELS, LABELS = coloured_images(60, 0, size=8)


class Wrapped(nn.Module):
    def __init__(self, run, model=None):
        super().__init__()
        self.run, self.model = run, model

    def forward(self, x):
        return self.run(self.model, x)


def by_colour(order=(0, 1, 2)):
    return Wrapped(lambda _, x: 20 * x.mean((2, 3))[:, list(order)])


def in_place(model, x):
    x -= 0.3
    return model(x + 0.3)


def through_data(model, x):
    x.data.sub_(0.3)
    return model(x + 0.3)


def exported(model, shapes=None):
    return torch.export.export(model, (torch.rand(5, 1, 8, 8),), dynamic_shapes=shapes).module()


FORMS = {
    "in place": lambda m: Wrapped(in_place, m),
    "through data": lambda m: Wrapped(through_data, m),
    "half": lambda m: m.half(),
    "double": lambda m: m.double(),
    "casts its input": lambda m: Wrapped(lambda m, x: m(x.half()), m.half()),
    "logits": lambda m: Wrapped(lambda m, x: SimpleNamespace(logits=m(x)), m),
    "dict": lambda m: Wrapped(lambda m, x: {"logits": m(x)}, m),
    "tuple": lambda m: Wrapped(lambda m, x: (m(x), x), m),
    "loss first": lambda m: Wrapped(lambda m, x: (None, x.mean((1, 2, 3)), m(x)), m),
    "frozen": lambda m: torch.jit.freeze(torch.jit.script(m)),
    "one logit": lambda m: Wrapped(lambda m, x: m(x).diff()[:, 0], m),
    "sigmoid": lambda m: Wrapped(lambda m, x: m(x).diff().sigmoid(), m),
    "softmax": lambda m: nn.Sequential(m, nn.Softmax(1)),
    "exported": lambda m: exported(m, ({0: torch.export.Dim("n")},)),
    "exported for five images": exported,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_model_scores_as_the_plain_one(form, digits):
    images = digits[digits.labels < 2][:64]
    plain = nn.Sequential(nn.Flatten(), nn.Linear(64, 2, bias=False)).eval()
    x = images.floats()
    plain[1].weight.data = torch.stack([x[images.labels == n].mean(0).flatten() for n in (0, 1)])
    model, before = FORMS[form](copy.deepcopy(plain)), x.clone()
    adapted = Adapter(model, find_quirks(model, x))
    ours, expected = (outcomes(m, images, ["margin"], 0.2)["margin"] for m in (adapted, plain))
    assert torch.equal(ours, expected)
    assert 0 < expected.sum() < 60
    assert torch.equal(x, before)


@pytest.mark.parametrize("convert", [torch.jit.trace, torch.export.export])
def test_a_traced_or_exported_model_reaches_the_workers(convert):
    model = convert(by_colour(), (torch.rand(4, 3, 8, 8),))
    assert moras.evaluate(model, (PIXELS, LABELS), **QUICK).worst_case == 1


def test_a_model_without_gradients_is_attacked_without_them():
    model = Wrapped(lambda _, x: 20 * x.numpy().mean((2, 3)))
    result = moras.evaluate(model, (PIXELS[:12], LABELS[:12]), epsilon=0.45, **QUICK)
    assert (result.accuracy["pgd-10"], result.worst_case, result.has_gradients) == (1, 0, False)


def test_bad_luck_does_not_add_up_for_a_model_that_answers_at_random():
    def mostly_right(_, x):
        return x.mean((2, 3)) * (1 - 2 * (torch.rand(len(x), 1) < 0.1))

    settings = QUICK | {"attacks": "pgd-10,cw,margin", "checks": True}
    result = moras.evaluate(Wrapped(mostly_right), (PIXELS, LABELS), **settings)
    assert 0.75 < result.worst_case == result.accuracy["clean"] < 1
    assert "answers at random" in result.report.read_text()
    assert "masked" not in result.report.read_text()


def test_an_edited_model_gets_new_figures_and_an_unchanged_one_its_old_ones():
    first = moras.evaluate(by_colour(), (PIXELS, LABELS), **QUICK)
    assert moras.evaluate(by_colour().eval(), (PIXELS, LABELS), **QUICK).weights == first.weights
    edited = moras.evaluate(by_colour((0, 0, 0)), (PIXELS, LABELS), **QUICK)
    assert (edited.folder, edited.worst_case) == (first.folder, 1 / 3)
    assert "no better than always answering 0" in edited.report.read_text()


def test_images_come_at_their_own_size_and_with_the_models_channels():
    for number in range(8):
        Path(f"own/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (96, 70), 40 + 150 * (number % 2) + number).save(
            f"own/{number % 2}/{number}.png"
        )
    model = Wrapped(lambda _, x: 0.01 * x.view(-1, 70 * 96).sum(1) - 30)
    result = moras.evaluate(model, "own", **QUICK)
    assert (result.image_shape, result.worst_case) == ((1, 70, 96), 1)
    Image.new("L", (9, 9)).save("own/0/small.png")
    with pytest.raises(moras.InputError, match="--image-size"):
        moras.evaluate(model, "own", **QUICK)
    assert moras.evaluate(model, "own", image_size="70x96", **QUICK).images == 9


def test_another_class_order_is_noticed_and_classes_give_the_order_and_subsets():
    write_class_folders(Path("own"), PIXELS, LABELS)
    with pytest.raises(
        moras.InputError, match="--classes, which looks like class02,class00,class01"
    ):
        moras.evaluate(by_colour((2, 0, 1)), "own", **QUICK)
    result = moras.evaluate(by_colour((2, 1, 0)), "own", classes="class02,absent,class00", **QUICK)
    assert (result.worst_case, result.images, result.left_out) == (1, 40, {"of other classes": 20})
    assert [row.images for row in result.per_class] == [20, 0, 20]


def test_training_images_are_never_scored():
    write_class_folders(Path("own/train"), PIXELS[:45], LABELS[:45])
    with pytest.raises(moras.InputError, match="only training images"):
        moras.evaluate(by_colour(), "own", **QUICK)
    write_class_folders(Path("own/val"), PIXELS[42:], LABELS[42:])
    result = moras.evaluate(by_colour(), "own", **QUICK)
    assert (result.images, result.scored) == (15, "the val split of own")
    assert result.left_out == {"that are copies of training images": 3}


def test_a_loaded_model_is_scored_on_its_own_test_images(own_run):
    run, images = own_run
    stored = moras.evaluate(run, out="stored", **QUICK)
    for model in (moras.load(run), nn.Sequential(moras.load(run))):
        result = moras.evaluate(model, images, **QUICK)
        assert (result.data, result.accuracy["clean"]) == (stored.data, stored.accuracy["clean"])
    larger = moras.evaluate(moras.load(run), images, image_size=16, **QUICK)
    assert (larger.images, larger.image_shape, larger.weights) == (
        stored.images,
        (3, 16, 16),
        stored.weights,
    )
    with pytest.raises(moras.InputError, match="takes images of the shape"):
        moras.evaluate(run, image_size=16, out="stored", **QUICK)


def test_an_error_keeps_the_cause_from_its_second_line():
    model = Wrapped(lambda *_: nn.Linear(1, 1).load_state_dict({}))
    with pytest.raises(moras.InputError, match="Missing key"):
        moras.evaluate(model, (PIXELS, LABELS), **QUICK)


def in_inference_mode(model, x):
    with torch.inference_mode():
        return model(x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "change",
    [
        lambda model: nn.Sequential(model[0], prune.identity(model[1], "weight")),
        lambda model: nn.Sequential(model[0], nn.utils.parametrizations.weight_norm(model[1])),
        lambda model: torch.jit.trace(model, torch.rand(2, 3, 8, 8)),
        lambda model: Wrapped(in_inference_mode, model),
        lambda model: Wrapped(lambda own, x: own(x.sqrt().square()), model),
    ],
)
def test_another_form_of_a_model_gets_its_figures(change):
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 3, bias=False))
    model[1].weight.data = torch.eye(3).repeat_interleave(64, 1)
    dark = PIXELS * (PIXELS > 50), LABELS
    result = moras.evaluate(change(model), dark, epsilon=0.45, test_images=12, **QUICK)
    assert (result.accuracy["clean"], result.worst_case) == (1, 0)
