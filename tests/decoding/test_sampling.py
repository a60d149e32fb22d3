import numpy as np
import pytest
import torch
import transformers as hf

from pipeline.decoding.options import Options
from pipeline.decoding.sampling import Sampler
from pipeline.errors import InvalidInput, NumericalError

SIZE = 1001


def sampler(prompt=(), size=SIZE, **options):
    return Sampler(Options(**options), {}, list(prompt), size, {0})


def random_logits(spread, seed=0, size=SIZE):
    logits = (np.random.default_rng(seed).normal(size=size) * spread).astype(np.float32)
    logits.flags.writeable = False
    return logits


def reference_scores(logits, history, **options):
    processors = {
        "logit_bias": lambda bias: hf.SequenceBiasLogitsProcessor(
            {(token,): value for token, value in bias.items()}
        ),
        "repetition_penalty": hf.RepetitionPenaltyLogitsProcessor,
        "temperature": hf.TemperatureLogitsWarper,
        "top_k": hf.TopKLogitsWarper,
        "top_p": hf.TopPLogitsWarper,
        "min_p": hf.MinPLogitsWarper,
    }
    scores = torch.tensor(logits)[None]
    for name, processor in processors.items():
        if name in options:
            scores = processor(options[name])(torch.tensor([history]), scores)
    return scores[0]


@pytest.mark.parametrize("spread", [0.5, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.6},
        {"top_k": 5},
        {"top_k": 200, "temperature": 2.0},
        {"top_p": 0.8},
        {"top_p": 0.1, "temperature": 1.5},
        {"min_p": 0.2, "temperature": 1.3},
        {"top_p": 0.7, "min_p": 0.05},
        {"top_k": 20, "top_p": 0.8, "min_p": 0.1, "temperature": 0.7},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_of_transformers(options, spread):
    logits, draws = random_logits(spread), 3000
    expected = reference_scores(logits, [0], **options).softmax(0).double().numpy()
    picker = sampler(seed=1, **options)
    seen = np.bincount([picker.pick(logits) for _ in range(draws)], minlength=SIZE)
    assert not seen[expected == 0].any()
    assert seen[expected * draws > 12].all()
    # Kolmogorov's bound at p = 0.0001, by id and by rank.
    for order in (np.arange(SIZE), np.argsort(expected)):
        assert np.abs(np.cumsum((seen / draws - expected)[order])).max() < 2.23 / draws**0.5


def test_greedy_with_bias_and_repetition_equals_transformers():
    options = {"logit_bias": {5: 2.5, 9: -4.0}, "repetition_penalty": 1.4}
    history = [3, 5, 5, 700]
    picker = sampler(history, **options)
    for step in range(80):
        logits = random_logits(1, seed=step % 3) - step % 2 * 6
        history.append(picker.pick(logits))
        assert history[-1] == reference_scores(logits, history[:-1], **options).argmax()


def test_presence_and_frequency_count_the_reply_alone():
    logits, counts = random_logits(2), np.zeros(SIZE)
    picker = sampler([int(logits.argmax())] * 9, presence_penalty=0.7, frequency_penalty=0.3)
    for _ in range(80):
        token = picker.pick(logits)
        assert token == (logits - 0.7 * (counts > 0) - 0.3 * counts).argmax()
        counts[token] += 1


def test_equal_seeds_agree_and_others_differ():
    logits = random_logits(1)
    pickers = [sampler(temperature=1, seed=seed) for seed in (1, 1, 2, -1, None, None)]
    replies = [tuple(picker.pick(logits) for _ in range(8)) for picker in pickers]
    assert replies[0] == replies[1]
    assert len(set(replies)) == 5


def test_a_token_does_not_depend_on_how_earlier_ones_were_found():
    first, second = (sampler(top_p=0.3, seed=4) for _ in range(2))
    for step in range(20):
        first.pick(random_logits(0.1, step))
        second.pick(random_logits(9, step))
        assert first.pick(random_logits(1)) == second.pick(random_logits(1))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1e-300},
        {"top_k": 1},
        {"top_p": 0},
        {"min_p": 1},
        {"top_k": 3, "top_p": 0},
    ],
    ids=str,
)
def test_the_narrowest_settings_are_greedy(options):
    for seed in range(10):
        logits = random_logits(0.1, seed)
        assert sampler(**options).pick(logits) == logits.argmax()


def test_ties_go_to_the_lowest_id_or_are_drawn_evenly():
    logits = np.zeros(SIZE, np.float32)
    logits[[7, 40, 900]] = 1
    assert sampler().pick(logits) == 7
    for options in ({"top_k": 2}, {"top_p": 1e-9}):
        picker = sampler(seed=0, **options)
        assert {picker.pick(logits) for _ in range(40)} == {7, 40, 900}


@pytest.mark.parametrize("options", [{}, {"temperature": 50}, {"top_k": 4}, {"top_k": 99}], ids=str)
def test_ids_beyond_the_vocabulary_are_never_picked(options):
    logits = np.array([0] * 5 + [90] * 59, np.float32)
    picker = sampler(size=5, seed=0, **options)
    assert max(picker.pick(logits) for _ in range(50)) < 5
    with pytest.raises(InvalidInput, match="logit_bias"):
        sampler(size=5, logit_bias={5: 1})


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_raise(value, temperature):
    logits = random_logits(1).copy()
    logits[500] = value
    with pytest.raises(NumericalError):
        sampler(temperature=temperature).pick(logits)


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_an_end_token_finishes_unless_ignored(ignore_eos):
    picker = sampler(logit_bias={0: 100}, ignore_eos=ignore_eos)
    assert picker.pick(random_logits(1)) == 0
    assert picker.finished is not ignore_eos


@pytest.mark.parametrize("options", [{"temperature": 1}, {"top_p": 0.9}, {"top_k": 40}], ids=str)
def test_a_guess_shares_the_draw_of_the_token_that_it_is_for(options):
    picker, unwatched = (sampler(seed=3, **options) for _ in range(2))
    exact = near = 0
    for step in range(0, 300, 3):
        rows = [random_logits(2, step + ahead) for ahead in range(3)]
        guesses = [picker.guess(row, None, ahead)[0][0] for ahead, row in enumerate(rows)]
        ids = np.flatnonzero(rows[2] > 0)
        (rough, _), *_ = picker.guess((rows[2] + random_logits(0.2, 999))[ids], ids, 2)
        picked = [picker.pick(row) for row in rows]
        assert picked == [unwatched.pick(row) for row in rows]
        exact, near = exact + (guesses == picked), near + (rough == picked[2])
    assert exact == 100
    assert near > 75  # with draws of its own it would be about 5


def test_no_alternative_outweighs_a_guess_that_luck_has_lifted():
    for seed in range(20):
        picker = sampler(seed=seed, temperature=100, top_k=0, top_p=1)
        (_, lead), *alternatives = picker.guess(random_logits(5, seed), None, 0)
        assert all(weight <= lead for _, weight in alternatives)
