import pytest

from twinpool.bridge.messages.attempts import Sampling
from twinpool.server.routing.admission import AnswerLengths
from twinpool.server.routing.sample import Sample, SampleSpec


def spec(max_tokens, **sampling):
    return SampleSpec([1], 1 + max_tokens, Sampling(**sampling), None)


def after(written, max_tokens, serials=range(100), **sampling):
    lengths = AnswerLengths()
    for serial in serials:
        lengths.learn(Sample(spec(max_tokens, **sampling), None, None, serial, 0.0, [1] * written))
    return lengths


@pytest.mark.parametrize("written", [3, 900])
def test_the_length_of_answers_is_learned(written):
    assert after(written, 4000).expected_output(spec(4000), 0) == pytest.approx(written, rel=0.01)


def test_an_answer_that_met_its_limit_can_only_raise_the_estimate():
    unknown = AnswerLengths().expected_output(spec(4000), 0)
    assert after(5, 5).expected_output(spec(4000), 0) == unknown
    assert after(900, 900).expected_output(spec(4000), 0) > 850


def test_a_request_bounds_its_own_length():
    lengths = after(50, 4000)
    specs = spec(20), spec(4000, min_tokens=700), spec(4000, ignore_eos=True)
    assert [lengths.expected_output(each, 10) for each in specs] == [10, 690, 3990]


def test_forced_lengths_teach_nothing_and_a_batch_counts_once():
    def usual(lengths):
        return lengths.expected_output(spec(4000), 0)

    assert usual(after(900, 900, ignore_eos=True)) == usual(AnswerLengths())
    assert usual(after(900, 4000, min_tokens=900)) == usual(AnswerLengths())
    assert usual(after(900, 4000, serials=[7] * 100)) == usual(after(900, 4000, serials=[7]))
