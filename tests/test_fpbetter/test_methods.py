"""What makes each training method that method."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fpbetter import Images, Recipe, SkippableBlock, Stream, Trainer, train
from fpbetter.ema import EMA
from fpbetter.landscape import loss_landscape
from fpbetter.methods import METHODS
from fpbetter.methods.step import Step
from fpbetter.methods.thinning import keep_by_size
from fpbetter.muon import Muon
from fpbetter.sampler import Sampler
from fpbetter.state import pack, unpack
from search_spaces import Blueprint, build, find_architecture

EPSILON = 0.1
RECIPE = Recipe(epsilon=EPSILON, epochs=3, batch_size=32, label_smoothing=0, crop=False, flip=False)


def small_network():
    block = SkippableBlock(nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.Tanh()))
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), block, nn.Flatten(), nn.Linear(144, 10))


class Watched:
    """Steps of one method on grey images, with every input of the network kept."""

    def __init__(self, method, rate=0.1, **changes):
        self.model, self.inputs, self.memory = small_network(), [], {}
        self.before, self.recipe = copy.deepcopy(self.model), replace(RECIPE, **changes)
        self.method, self.optimizer = (
            METHODS[method],
            torch.optim.SGD(self.model.parameters(), rate),
        )
        self.x, self.labels = torch.rand(64, 1, 8, 8) * 0.3 + 0.35, torch.arange(64) % 10
        self.model.register_forward_pre_hook(lambda _, x: self.inputs.append(x[0].detach().clone()))

    def step(self, index=0, progress=0.0):
        """The perturbation in each pass."""
        self.inputs.clear()
        parts = (self.model, self.recipe.resolved, Sampler(self.model, self.recipe), self.optimizer)
        held_out = Images(self.x[:8], self.labels[:8])
        self.method.train(Step(*parts, self.memory, held_out, self.x, self.labels, index, progress))
        return [x - self.x for x in self.inputs if len(x) == len(self.x)]

    def loss(self, delta):
        return F.cross_entropy(self.before(self.x + delta), self.labels)

    def gradient(self, delta, **options):
        delta = delta.clone().requires_grad_()
        return torch.autograd.grad(self.loss(delta), delta, **options)[0]

    def assert_descended(self, loss):
        gradients = torch.autograd.grad(loss, list(self.before.parameters()))
        pairs = zip(self.before.parameters(), self.model.parameters(), gradients, strict=True)
        for old, new, gradient in pairs:
            torch.testing.assert_close(new, old - 0.1 * gradient, atol=1e-5, rtol=0)


def close(a, b):
    return ((a - b).abs() < 1e-5).float().mean() > 0.999  # a gradient near 0 may change its sign


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["PDARTS", "334131"])
def test_every_method_resumes_exactly_on_cells(method, name, digits):
    blueprint = Blueprint(find_architecture(name, "nb201"), 10, 2, 1, mean=(0.3,), std=(0.4,))
    recipe, start = Recipe(method, EPSILON, 6, 32, replays=2), build(blueprint)
    unbroken = Trainer(copy.deepcopy(start), digits[:24], recipe)
    state = Trainer(start, digits[:24], recipe).state()
    for _ in range(3):
        unbroken.run_epoch()
        resumed = Trainer(build(blueprint), digits[:24], recipe)
        resumed.restore(*unpack(pack(*state)))
        resumed.run_epoch()
        state = resumed.state()
    tensors, _ = unbroken.state()
    assert tensors.keys() == state[0].keys()
    assert all(torch.equal(tensor, state[0][key]) for key, tensor in tensors.items())


def test_n_fgsm_starts_twice_as_wide_and_does_not_project():
    run = Watched("n-fgsm")
    start, end = run.step()
    assert 1.9 * EPSILON < start.abs().max() <= 2 * EPSILON + 1e-6
    assert close(end, start + EPSILON * run.gradient(start).sign())


def test_free_updates_at_each_replay_and_carries_its_perturbation_over():
    run = Watched("free", replays=3, batch_size=64)
    updates = []
    run.optimizer.register_step_post_hook(lambda *_: updates.append(len(run.inputs)))
    first = run.step()
    assert updates == [1, 2, 3]
    assert not first[0].any()
    assert close(first[1], EPSILON * run.gradient(first[0]).sign())
    carried = run.memory["delta"][:64].clone()
    assert carried.any()
    assert close(run.step()[0], carried)


def test_yopo_steps_through_the_first_layer_alone_and_sums_five_gradients():
    run = Watched("yopo")
    deltas, first, rest = run.step(), run.before[0], run.before[1:]
    assert len(deltas) == 5
    delta, features = deltas[0], first(run.x + deltas[0])
    (held,) = torch.autograd.grad(F.cross_entropy(rest(features), run.labels), features)
    for _ in range(3):
        delta = delta.detach().requires_grad_()
        (gradient,) = torch.autograd.grad((first(run.x + delta) * held).sum(), delta)
        delta = (delta + EPSILON / 4 * gradient.sign()).clamp(-EPSILON, EPSILON)
    assert close(deltas[1], delta)
    run.assert_descended(sum(map(run.loss, deltas)))


def test_fgsm_ga_adds_the_misalignment_of_two_gradients():
    run = Watched("fgsm-ga")
    zero, noise, end = run.step()
    here, nearby = run.gradient(zero), run.gradient(noise, create_graph=True)
    assert close(end, EPSILON * here.sign())
    cosine = F.cosine_similarity(here.flatten(1), nearby.flatten(1)).mean()
    run.assert_descended(run.loss(end) + 0.2 * (1 - cosine))


def test_fgsm_ckpt_trains_on_the_first_misclassified_point():
    run = Watched("fgsm-ckpt")
    run.labels[8:] = run.before(run.x[8:]).argmax(1)
    _, two_thirds, _, _, chosen = run.step()
    points = torch.stack([share * 1.5 * two_thirds for share in (0, 1 / 3, 2 / 3, 1)])
    wrong = torch.stack([run.before(run.x + delta).argmax(1) != run.labels for delta in points])
    wrong[-1] = True
    first = wrong.int().argmax(0)
    assert len(first.unique()) > 2
    assert close(chosen, points[first, torch.arange(64)])


def test_fastadv_plus_turns_to_pgd_for_twenty_batches_after_a_drop():
    run = Watched("fastadv+")
    assert len(run.step(0)) == 2
    run.memory["accuracy"] = 1.0
    assert [len(run.step(index)) for index in (19, 20, 39)] == [2, 11, 11]
    run.memory["accuracy"] = 0.0
    assert len(run.step(40)) == 2


def test_fastadv_plus_never_trains_on_the_batch_that_it_watches(digits):
    trainer = Trainer(small_network(), digits[:320], replace(RECIPE, method="fastadv+"))
    assert torch.equal(
        torch.cat([trainer.held_out.floats(), trainer.images.floats()]), digits[:320].floats()
    )
    assert len(trainer.held_out) == 32


def test_fastadvw_ends_with_pgd():
    run = Watched("fastadvw")
    assert [len(run.step(0, progress)) for progress in (0.69, 0.71)] == [2, 11]


def zeros_after_the_activation(method, progress):
    run, shares = Watched(method, rate=0), []
    run.model[0].bias.data += 10  # so that the ReLU itself makes no zero
    run.model[2].register_forward_pre_hook(lambda _, x: shares.append((x[0] == 0).float().mean()))
    run.step(0, progress)
    run.model(run.x)
    return float(shares[1] - shares[2])


def test_dropout_fades_out_by_half_time():
    shares = [zeros_after_the_activation("dropout", progress) for progress in (0, 0.25, 0.5)]
    assert shares == pytest.approx([0.5, 0.25, 0], abs=0.03)


def test_stochastic_keeps_large_activations_more_often_and_their_mean():
    x = torch.tensor([0.01, 0.1, 2.89]).repeat(20_000, 1)
    kept = keep_by_size(x)
    assert (kept > 0).float().mean(0).diff().gt(0.2).all()
    assert kept.mean(0) == pytest.approx(x[0], rel=0.1)
    run = Watched("stochastic", rate=0)
    outputs = []
    run.model[1].register_forward_hook(lambda _, x, out: outputs.append((x[0].clamp(min=0), out)))
    run.step()
    run.model(run.x)
    assert [torch.equal(*pair) for pair in outputs] == [False, False, True]


def test_a_ticket_is_the_first_weights_under_the_mask_of_the_trained_ones():
    run = Watched("ticket")
    run.step(0, 0.0)
    trained = torch.cat([w.detach().flatten() for w in run.model.parameters() if w.ndim > 1])
    run.optimizer.param_groups[0]["lr"] = 0
    run.step(1, 0.2)
    first, now = (
        torch.cat([w.flatten() for w in model.parameters() if w.ndim > 1])
        for model in (run.before, run.model)
    )
    assert (now == 0).float().mean() == pytest.approx(0.8, abs=0.01)
    assert torch.equal(now[now != 0], first[now != 0])
    assert trained[now != 0].abs().min() > trained[now == 0].abs().max()


def test_a_ticket_stays_sparse_and_its_dense_epochs_are_never_chosen(digits):
    model = small_network()
    history = train(model, digits[64:320], replace(RECIPE, method="ticket", epochs=5), digits[:64])
    assert history[0].unfit
    weights = torch.cat([weight.flatten() for weight in model.parameters() if weight.ndim > 1])
    assert (weights == 0).float().mean() == pytest.approx(0.8, abs=0.01)


def test_fp_better_plus_penalises_the_move_of_the_logits():
    run = Watched("fp-better+", noise=2, logit_penalty=10)
    start, end = run.step()
    assert end.abs().max() > 2 * EPSILON
    moved = F.mse_loss(run.before(run.x + end), run.before(run.x + start))
    run.assert_descended(run.loss(end) + 10 * moved)


def test_epsilon_ramps_up_and_the_step_size_is_a_setting():
    run = Watched("fgsm-rs", ramp=0.5, step_size=0.5)
    start, end = run.step(0, 0.25)
    assert end.abs().max() == pytest.approx(EPSILON / 2, rel=0.01)
    assert (end - start).abs().max() == pytest.approx(EPSILON / 4, rel=0.01)


def test_the_average_forgets_the_first_weights_soon_and_then_slows_down():
    model = nn.BatchNorm1d(1)
    average = EMA(model, 0.9995)
    model.weight.data.fill_(5), model.running_mean.fill_(5)
    for done in range(1, 11):
        average.update(average.share(done))
    assert [average.model.weight.item(), average.model.running_mean.item()] == pytest.approx(
        [5, 5], abs=0.01
    )
    model.weight.data.fill_(1005)
    average.update(average.share(100_000))
    assert average.model.weight.item() == pytest.approx(5.5, abs=0.01)


def test_the_averaged_weights_are_the_ones_kept(digits):
    trainer = Trainer(small_network(), digits[:128], replace(RECIPE, averaging=0.99))
    trainer.run_epoch()
    tensors, _ = trainer.state()
    assert torch.equal(tensors["best/0.weight"], trainer.ema.model[0].weight)
    assert not torch.equal(tensors["last/0.weight"], trainer.model[0].weight)


def test_temporal_only_sampling_treats_all_blocks_alike():
    model = nn.Sequential(*(SkippableBlock(nn.Identity()) for _ in range(3)))
    assert Sampler(model, Recipe(spatial=False)).keep_probabilities().tolist() == [0.5] * 3


def test_a_stream_trains_like_images_in_memory_and_reads_a_batch_at_a_time(digits, monkeypatch):
    monkeypatch.setattr("fpbetter.scoring.VALUES_IN_A_GROUP", 1)  # as for large images
    sizes, one = [], small_network()
    other = copy.deepcopy(one)

    def read(rows):
        sizes.append(len(rows))
        return digits.pixels[rows]

    stream = Stream(read, torch.arange(len(digits)), digits.labels)
    train(one, digits[200:520], RECIPE, digits[:200])
    train(other, stream[200:520], RECIPE, stream[:200])
    assert torch.equal(one[0].weight, other[0].weight)
    assert max(sizes) <= 128


def test_the_landscape_rises_along_the_attack_from_the_clean_loss(trained, digits):
    losses = loss_landscape(trained, digits[:8], EPSILON, points=3)
    clean = F.cross_entropy(trained(digits[:8].floats()), digits.labels[:8])
    assert losses[1, 1] == pytest.approx(clean.item(), rel=1e-4)
    assert losses[2, 1] > losses[1].max()


def test_muon_evens_out_a_convolutions_step_and_leaves_the_rest_to_sgd():
    conv, zero = nn.Conv2d(4, 3, 3), nn.Conv2d(4, 3, 3)
    nn.init.zeros_(zero.weight)
    old, old_bias = conv.weight.detach().clone(), conv.bias.detach().clone()
    gradient = torch.randn(3, 4, 3, 3) * torch.tensor([1, 0.2, 0.05]).view(3, 1, 1, 1)
    conv.weight.grad, zero.weight.grad, conv.bias.grad = gradient, gradient, torch.ones(3)
    Muon([*conv.parameters(), zero.weight], lr=0.1, momentum=0.9).step()
    step = (conv.weight.detach() - old).flatten(1)
    assert conv.weight.norm().item() == pytest.approx(old.norm().item())
    assert step.norm() / old.norm() == pytest.approx(0.025, rel=0.05)
    assert torch.linalg.cond(step) < 2
    assert (step * gradient.flatten(1)).sum(1).lt(0).all()
    torch.testing.assert_close(conv.bias.detach(), old_bias - 0.1)
    assert zero.weight.any()


def test_fp_better_plus_starts_with_single_clean_passes_and_then_ramps_up():
    run = Watched("fp-better+", clean_share=0.2, ramp=0.4, noise=1, project=False)
    run.recipe = replace(run.recipe, method="fp-better+")
    (only,) = run.step(0, 0.1)
    assert not only.any()
    start, end = run.step(1, 0.3)
    assert start.abs().max() == pytest.approx(EPSILON / 2, rel=0.01)
    assert end.abs().max() == pytest.approx(EPSILON, rel=0.01)
