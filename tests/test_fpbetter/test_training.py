import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

from fpbetter import Epoch, Images, Recipe, SkippableBlock, Trainer, UnfitError, train, validate
from fpbetter.ema import EMA
from fpbetter.fitness import balanced_accuracy, has_collapsed
from fpbetter.images import augment, epoch_batches
from fpbetter.methods import METHODS, Method
from fpbetter.precision import trains_in_bf16
from fpbetter.sampler import Sampler
from fpbetter.state import pack, unpack
from fpbetter.training import best_epoch

RECIPE = Recipe(epsilon=0.1, epochs=3, batch_size=64, schedule="triangular", crop=False, flip=False)


def own_network(blocks=4):
    def branch():
        return nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1))

    body = [SkippableBlock(branch()) for _ in range(blocks)]
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), *body, nn.Linear(32, 10))


def branches_run_per_pass(recipe, digits):
    model, passes = own_network(), []
    model.register_forward_pre_hook(lambda *_: passes.append([]))
    for depth, block in enumerate(model[2:-1]):
        block.branch.register_forward_hook(lambda *_, depth=depth: passes[-1].append(depth))
    train(model, digits[:640], replace(recipe, epochs=2))
    return passes


@pytest.mark.parametrize("method", [*METHODS, "pgd-2", "pgd-3"])
def test_every_method_learns_on_a_network_of_the_users_own(method, digits):
    model = own_network()
    train(
        model,
        digits[256:],
        Recipe(method, 0.1, 3, 64, 0.05, "triangular", crop=False, flip=False),
        digits[:256],
    )
    assert validate(model, digits[:256], ["pgd"], 0.1).accuracy["clean"] > 0.75


def test_adversarial_training_is_more_robust_than_standard(digits):
    robust = {}
    for method in ("standard", "fp-better"):
        model = own_network()
        train(model, digits[256:], replace(RECIPE, method=method, epochs=10, label_smoothing=0))
        robust[method] = validate(model, digits[:256], ["pgd-10"], 0.1).accuracy["pgd-10"]
    assert robust["fp-better"] > robust["standard"] + 0.1


def test_both_passes_run_the_same_subnetwork_and_no_other_branch(digits):
    passes = branches_run_per_pass(RECIPE, digits)
    assert passes[0::2] == passes[1::2]
    assert all(0 in depths for depths in passes)
    assert 0.2 < sum(3 in depths for depths in passes) / len(passes) < 0.8


def test_the_update_can_use_the_whole_network(digits):
    passes = branches_run_per_pass(replace(RECIPE, update="whole"), digits)
    assert all(len(depths) == 4 for depths in passes[1::2])
    assert any(len(depths) < 4 for depths in passes[0::2])


def test_sampling_ends_with_its_share_of_the_training(digits):
    passes = branches_run_per_pass(replace(RECIPE, p_min=0, sampled_share=0.75), digits)
    assert [3 in depths for depths in passes] == [False] * 30 + [True] * 10


@pytest.mark.parametrize(("method", "passes"), [("standard", 1), ("fgsm-rs", 2), ("pgd-7", 8)])
def test_other_methods_run_the_whole_network(method, passes, digits):
    assert (
        branches_run_per_pass(replace(RECIPE, method=method), digits)
        == [[0, 1, 2, 3]] * 20 * passes
    )


@pytest.mark.parametrize(
    ("variant", "expected"),
    [("code", [1, 5 / 6, 4 / 6, 0.5]), ("paper", [0.875, 0.75, 0.625, 0.5])],
)
def test_keep_probabilities(variant, expected):
    sampler = Sampler(own_network(), Recipe(variant=variant))
    assert sampler.keep_probabilities().tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("variant", "improving", "start", "expected"),
    [
        ("code", True, 0.5, 0.5),
        ("code", False, 0.5, 0.54),
        ("code", False, 0.88, 0.9),
        ("code", False, 1.0, 1.0),
        ("paper", True, 0.5, 0.54),
        ("paper", False, 0.5, 0.5),
        ("paper", True, 0.98, 1.0),
    ],
)
def test_temporal_rule(variant, improving, start, expected):
    sampler = Sampler(own_network(), Recipe(variant=variant, p_min=start))
    sampler.adapt(loss_fell=improving, accuracy_rose=improving)
    assert sampler.p_min == pytest.approx(expected)


def test_only_the_authors_variant_smooths_labels_unless_told():
    recipes = [Recipe(), Recipe(variant="paper"), Recipe("fgsm-rs"), Recipe(label_smoothing=0)]
    assert [recipe.smoothing for recipe in recipes] == [0.556, 0, 0, 0]


def test_schedules():
    rates = [Recipe().rate_at((epoch + 0.5) / 110) for epoch in (0, 99, 100, 104, 105)]
    assert rates == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001])
    assert [RECIPE.rate_at(share) for share in (0, 0.4, 1)] == [0, 0.1, 0]


def test_a_restored_trainer_continues_exactly(digits):
    recipe, start = replace(RECIPE, variant="paper", epochs=4, crop=True), own_network()
    unbroken = Trainer(copy.deepcopy(start), digits[64:512], recipe, digits[:64])
    state = Trainer(start, digits[64:512], recipe).state()
    while not unbroken.finished:
        unbroken.run_epoch()
        resumed = Trainer(own_network(), digits[64:512], recipe, digits[:64])
        resumed.restore(*state)
        resumed.run_epoch()
        state = resumed.state()
    tensors, values = unbroken.state()
    assert values["p_min"] == state[1]["p_min"] > 0.5
    assert tensors.keys() == state[0].keys()
    assert all(torch.equal(tensor, state[0][name]) for name, tensor in tensors.items())


def test_the_best_epoch_is_never_an_unfit_one():
    def epoch(number, pgd, unfit=None):
        return Epoch(number, 1.0, 0.5, 0.5, 1.0, {"clean": 0.8, "pgd-10": pgd}, unfit)

    assert best_epoch([epoch(1, 0.2), epoch(2, 0.3), epoch(3, 0.4, "x"), epoch(4, 0.1)]).number == 2
    assert best_epoch([epoch(1, 0.4, "x")]) is None


def test_the_model_ends_at_its_best_epoch(digits):
    model, recipe = own_network(), replace(RECIPE, epochs=6, schedule="steps", learning_rate=0.3)
    history = train(model, digits[64:256], recipe, digits[:64])
    best = best_epoch(history)
    assert validate(model, digits[:64], ["fgsm", "pgd-10"], 0.1).accuracy == best.validation


def test_divergence_is_an_error(digits):
    with pytest.raises(UnfitError, match="non-finite"):
        train(own_network(), digits[:256], replace(RECIPE, learning_rate=1e30))


def test_fp_better_refuses_a_model_with_nothing_to_skip(digits):
    with pytest.raises(ValueError, match="SkippableBlock"):
        Trainer(own_network(blocks=0), digits, RECIPE)


def test_a_model_that_gives_one_class_is_unfit(digits):
    model = own_network()
    model[-1].bias.data[3] = 1e3
    assert validate(model, digits[:100], ["fgsm"], 0.1).unfit == "predicts one class"


def test_collapse_is_found_even_when_only_fgsm_is_asked_for():
    class DefeatsOneStep(nn.Module):
        """Right at the image and at the ball's edge, and wrong in between."""

        def forward(self, x):
            label, moved = (x[:, 0, 0, 0] > 0.5).long(), x[:, 0, 0, 1] - 0.5
            lead = 1 - moved - 10 * ((moved > 0.02) & (moved < 0.09))
            return nn.functional.one_hot(label, 2) * lead[:, None]

    x, labels = torch.full((20, 1, 1, 2), 0.5), torch.arange(20) % 2
    x[:, 0, 0, 0] = labels
    scores = validate(DefeatsOneStep(), Images(x, labels), ["fgsm"], 0.1)
    assert scores.accuracy == {"clean": 1, "fgsm": 1}
    assert scores.unfit.startswith("collapsed")
    assert not has_collapsed(fgsm=0.09, pgd=0.0)
    assert not has_collapsed(fgsm=0.6, pgd=0.4)


def test_uneven_classes_count_equally():
    labels = torch.tensor([0] * 90 + [1] * 10)
    assert balanced_accuracy(labels == 0, labels) == 0.5


@pytest.mark.parametrize(("count", "size"), [(129, 128), (3, 2), (256, 128), (5, 128)])
def test_an_epoch_has_every_image_once_and_no_batch_of_one(count, size):
    images = Images(torch.zeros(count, 1, 2, 2, dtype=torch.uint8), torch.arange(count))
    labels = [images.labels[rows] for rows in epoch_batches(images, size)]
    assert sorted(torch.cat(labels).tolist()) == list(range(count))
    assert min(map(len, labels)) > 1


def test_batches_of_one_size_have_every_image_and_none_twice_in_a_batch():
    images = Images(torch.zeros(103, 1, 2, 2, dtype=torch.uint8), torch.arange(103))
    batches = epoch_batches(images, 4, one_size=True)
    assert {len(rows.unique()) for rows in batches} == set(map(len, batches)) == {4}
    assert torch.cat(batches).unique().tolist() == list(range(103))


def test_augmentation_shifts_by_up_to_four_pixels_and_mirrors():
    x = torch.zeros(2000, 1, 32, 32)
    x[:, 0, 10, 6] = 1
    _, _, rows, columns = augment(x, crop=True, flip=True).nonzero().T
    assert set(rows.tolist()) == set(range(6, 15))
    assert set(columns.tolist()) == {*range(2, 11), *range(21, 30)}
    assert torch.equal(augment(x, crop=False, flip=False), x)


@pytest.mark.parametrize(
    "mistake",
    [{"schedule": "triangle"}, {"update": "all"}, {"epsilon": 8}, {"epochs": 0}, {"mu": 4}],
)
def test_a_mistaken_recipe_is_refused(mistake):
    with pytest.raises(ValueError, match=next(iter(mistake))):
        Recipe(**mistake)


def test_normalised_images_are_refused(digits):
    normalised = Images(digits.floats() * 2 - 1, digits.labels)
    with pytest.raises(ValueError, match="normalise inside"):
        Trainer(own_network(), digits, RECIPE, normalised)
    with pytest.raises(ValueError, match="normalise inside"):
        validate(own_network(), normalised, ["fgsm"], 0.1)


def test_balanced_batches_draw_a_small_class_as_often_as_a_large_one():
    images = Images(torch.zeros(2000, 1, 4, 4), (torch.arange(2000) < 100).long())
    batches = epoch_batches(images, 100, balance=True)
    assert 900 < sum(int(images.labels[rows].sum()) for rows in batches) < 1100


def test_torchs_own_grouped_convolutions_never_train_in_bf16_on_a_cpu(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert trains_in_bf16(nn.Conv2d(4, 4, 3), RECIPE)
    assert not trains_in_bf16(nn.Conv2d(4, 4, 3, groups=4), RECIPE)
    assert not trains_in_bf16(nn.Conv2d(4, 4, 3), replace(RECIPE, kernels="compiled"))


def test_a_changed_method_brings_its_own_defaults():
    plus = replace(Recipe(), method="fp-better+")
    assert plus.resolved == Recipe("fp-better+").resolved
    assert (plus.resolved.optimizer, plus.resolved.label_smoothing) == ("muon", 0)
    assert replace(plus, method="fgsm-rs").resolved.optimizer == "sgd"
    assert replace(Recipe(optimizer="sgd"), method="fp-better+").resolved.optimizer == "sgd"


def counting(step):
    step.memory["history"] = step.memory["p_min"] = step.memory.get("history", 0) + 1
    return step.learn(step.logits(step.x))


def test_a_methods_memory_and_any_optimisers_state_survive_a_checkpoint(digits, monkeypatch):
    monkeypatch.setitem(METHODS, "counting", Method(counting))

    def with_adam(model):
        trainer = Trainer(model, digits[:128], replace(RECIPE, method="counting"))
        trainer.optimizer = torch.optim.Adam(model.parameters(), amsgrad=True)
        return trainer

    unbroken, resumed = with_adam(own_network()), with_adam(own_network())
    unbroken.run_epoch()
    resumed.restore(*unpack(pack(*unbroken.state())))
    assert resumed.run_epoch().loss == unbroken.run_epoch().loss
    assert (len(resumed.history), resumed.memory["history"], resumed.sampler.p_min) == (2, 4, 0.5)
    assert torch.equal(resumed.model[1].weight, unbroken.model[1].weight)


def test_a_model_that_finds_a_rare_class_does_not_predict_one_class():
    labels = (torch.arange(300) < 3).long()
    images, model = (
        Images(labels.view(-1, 1, 1, 1).float(), labels),
        nn.Sequential(nn.Flatten(), nn.Linear(1, 2)),
    )
    model[1].load_state_dict({"weight": torch.tensor([[0.0], [2]]), "bias": torch.tensor([1.0, 0])})
    assert validate(model, images, ["fgsm"], 0.1).unfit is None
    model[1].bias.data[0] = 9
    assert validate(model, images, ["fgsm"], 0.1).unfit == "predicts one class"


def test_a_number_of_steps_cuts_the_last_epoch_short_and_ends_the_schedule(digits):
    trainer, shares = Trainer(own_network(), digits[:640], replace(RECIPE, steps=23)), []
    while not trainer.finished:
        trainer.run_epoch(shares.append)
    assert (len(trainer.history), len(shares), shares[-1]) == (3, 23, 1)
    assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(0.1 * (0.5 / 23) / 0.6)


def test_only_validated_epochs_can_be_the_best(digits):
    recipe = replace(RECIPE, epochs=5, validations=2)
    history = train(own_network(), digits[256:], recipe, digits[:256])
    assert [epoch.number for epoch in history if epoch.validation] == [3, 5]
    assert best_epoch(history[:2]) is None


def test_the_trapezoid_rises_holds_and_falls():
    rates = map(Recipe(schedule="trapezoid", learning_rate=1).rate_at, (0.075, 0.2, 0.3, 0.65, 1))
    assert list(rates) == pytest.approx([0.5, 1, 1, 0.5, 0])


def test_a_shift_moves_an_image_by_at_most_that_many_pixels():
    x = torch.zeros(200, 1, 32, 32)
    x[:, :, 16, 16] = 1
    rows = augment(x, crop=True, flip=False, shift=1).nonzero()[:, 2]
    assert set(rows.tolist()) == {15, 16, 17}


def test_a_hair_of_robustness_need_not_outweigh_much_clean_accuracy():
    scores = [{"clean": 0.7825, "pgd-10": 0.516}, {"clean": 0.819, "pgd-10": 0.5135}]
    history = [Epoch(i + 1, 1, 0.5, 0.5, 1, own, None) for i, own in enumerate(scores)]
    assert [best_epoch(history, weight).number for weight in (0, 0.4)] == [1, 2]


def test_the_average_follows_a_tensor_that_a_layer_assigns_anew():
    ema = EMA(layer := torch.nn.BatchNorm1d(2), 0.5)
    layer.running_mean, layer.weight.data = torch.full((2,), 4.0), torch.full((2,), 3.0)
    ema.update(0.5)
    assert (ema.model.running_mean.tolist(), ema.model.weight.tolist()) == ([2, 2], [2, 2])
