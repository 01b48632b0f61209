"""The suffix index's ring, and predictions from alignments with the texts in it."""

import random

import pytest

from twinpool.kernels.native import cpu

TEXT = list(range(100))


def ring_of(*texts, capacity=1024):
    ring = cpu.TokenRing(capacity)
    for text in texts:
        cpu.Aligner(ring, 0, text)
    return ring


def drafted(ring, prompt, answer=(), count=5, salt=0):
    aligner = cpu.Aligner(ring, salt, prompt)
    for token in answer:
        aligner.append(token)
    return [token for token, _ in aligner.draft([], count, 0)]


@pytest.mark.parametrize("seed", range(10))
def test_sequences_that_grow_in_turns_are_each_drafted_whole_under_their_own_salt(seed):
    chance, ring = random.Random(seed), cpu.TokenRing(1 << 12)
    texts = [[1000 * own] for own in range(4)]
    aligners = [cpu.Aligner(ring, own % 2, text) for own, text in enumerate(texts)]
    for own in chance.choices(range(4), k=200):
        texts[own].append(texts[own][-1] + 1)
        aligners[own].append(texts[own][-1])
    for own, text in enumerate(texts):
        assert drafted(ring, text[:3], count=len(text) - 3, salt=own % 2) == text[3:]
        assert drafted(ring, text[:3], salt=1 - own % 2) == []


@pytest.mark.parametrize(
    ("edit", "resumes_at"),
    [([500], 41), ([500, 501, 502], 43), ([500, 40], 41), ([500, 501, 41], 42), ([44], 45)],
    ids=["replaced", "three replaced", "inserted", "lengthened", "deleted"],
)
def test_a_copy_goes_on_through_an_edit(edit, resumes_at):
    decoys = [[700, token, 701] for token in (40, 41, 44)]  # Exact matches as long, and later.
    ring = ring_of(TEXT, *decoys, *decoys)
    assert drafted(ring, TEXT[:40], edit) == TEXT[resumes_at : resumes_at + 5]


def test_a_rename_is_foreseen_in_a_context_where_it_was_never_seen():
    old, new = ([name if at % 25 == 20 else at for at in TEXT] for name in (500, 501))
    assert drafted(ring_of(old), new[:10], new[10:40], count=50) == new[40:90]
    undone = [*new[10:30], *old[30:90]]
    assert drafted(ring_of(old), new[:10], undone, count=8) == old[90:98]


def test_a_lead_is_drafted_from_and_then_forgotten():
    aligner = cpu.Aligner(ring_of(TEXT), 0, TEXT[:10])
    alone = aligner.draft([], 5, 0)
    assert [token for token, _ in aligner.draft([10, 11, 500, 13], 3, 0)] == [14, 15, 16]
    assert aligner.draft([], 5, 0) == alone and aligner.append(10) == alone[0]


def test_a_draft_ends_where_its_joint_probability_falls_too_low():
    aligner = cpu.Aligner(ring_of(TEXT, TEXT[:20] + TEXT[50:]), 0, TEXT[:15])
    assert len(aligner.draft([], 64, 0.6)) == 5 and len(aligner.draft([], 30, 0)) == 30


@pytest.mark.parametrize("seed", range(10))
def test_probabilities_are_sound_while_a_small_ring_is_overwritten(seed):
    chance, ring = random.Random(seed), cpu.TokenRing(64)
    aligners = {}
    for _ in range(2000):
        salt = chance.randrange(3)
        own = range(10 * salt, 10 * salt + 4)
        if salt not in aligners or chance.random() < 0.05:
            aligners[salt] = cpu.Aligner(ring, salt, chance.choices(own, k=chance.randrange(90)))
        aligners[salt].append(chance.choice(own))
        assert all(token in own and 0 <= p < 1 for token, p in aligners[salt].draft([], 20, 0))


def test_the_ring_forgets_the_oldest_and_a_sequence_outlives_its_beginning():
    ring = cpu.TokenRing(64)
    first = cpu.Aligner(ring, 0, [1, 2, 3, 1])
    assert first.draft([], 1, 0)[0][0] == 2
    cpu.Aligner(ring, 0, list(range(100, 300)))
    assert first.draft([], 1, 0) == drafted(ring, [200]) == []
    assert first.append(4) is first.append(5) is None
    assert drafted(ring, [4], count=1) == [5]
    assert drafted(ring, list(range(280, 290))) == list(range(290, 295))


def test_salts_that_share_a_small_table_see_nothing_of_each_other():
    assert not any(
        drafted(ring_of([1, 2, 3, 4], capacity=16), [1, 2, 3], salt=salt) for salt in range(1, 2000)
    )


def test_a_chats_earlier_turns_do_not_push_other_texts_out():
    ring, chat = ring_of([5001, 5002, 5003], capacity=1 << 13), list(range(2000))
    for turn in range(1000, 2001, 50):
        cpu.Aligner(ring, 0, chat[:turn]).append(7)
    assert drafted(ring, [5001, 5002], count=1) == [5003]
    assert drafted(ring, chat[:40], count=1900) == chat[40:1940]
