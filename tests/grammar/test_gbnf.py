import random
from itertools import product

import pytest
from llguidance import LLMatcher, LLTokenizer

from processes import SMALL
from twinpool.checkpoint.files import find
from twinpool.grammar.gbnf import as_lark

LONGEST = 5
TEXTS = ["".join(each) for size in range(LONGEST + 1) for each in product("ab", repeat=size)]
# Each with the texts that it stands for.
ITEMS = {
    '"a"': {"a"},
    '"ab"': {"ab"},
    '"bba"': {"bba"},
    '"b"?': {"", "b"},
    "[ab]": {"a", "b"},
    "[a]+": {"a" * size for size in range(1, LONGEST + 1)},
    '"ab"*': {"", "ab", "abab"},
    '("a" | "ab")': {"a", "ab"},
    "[b]{1,2}": {"b", "bb"},
}
WORDS = " | ".join(f'"w{number}x"' for number in range(600))
NAMES = "root", "left-part", "Other"


def sentences(rules):
    found = ITEMS | {name: set() for name in rules}
    while True:
        before = sum(map(len, found.values()))
        for name, options in rules.items():
            for items in options:
                texts = {""}
                for item in items:
                    texts = {a + b for a in texts for b in found[item] if len(a + b) <= LONGEST}
                found[name] |= texts
        if sum(map(len, found.values())) == before:
            return found["root"]


@pytest.mark.parametrize("seed", range(40))
def test_a_random_grammar_accepts_its_sentences_and_no_others(seed):
    chance = random.Random(seed)

    def some(items):
        return chance.choices(items, k=chance.randint(1, 3))

    rules = {name: [some([*ITEMS]), some([*ITEMS, *NAMES * 2])] for name in NAMES}
    text = "\n".join(f"{name} ::= {' | '.join(map(' '.join, rules[name]))}" for name in NAMES)
    start = LLMatcher(LLTokenizer("byte"), LLMatcher.grammar_from_lark(as_lark(text)), log_level=0)

    def accepts(sentence):
        matcher = start.deep_copy()
        return matcher.consume_tokens(list(sentence.encode())) and matcher.is_accepting()

    assert set(filter(accepts, TEXTS)) == sentences(rules), text


@pytest.mark.parametrize(
    "grammar, text",
    [
        ('root ::= (text | "(" root ")")*\ntext ::= [^()]+', "Some words (and more of them). "),
        ('root ::= "<p>" (text | root)* "</p>"\ntext ::= [^<]+', "<p>One long sentence of prose. "),
    ],
)
def test_free_text_in_a_recursive_grammar_fits_the_parser_on_a_real_vocabulary(grammar, text):
    model = find(SMALL)
    matcher = LLMatcher(model.grammar_tokenizer(), as_lark(grammar), log_level=0)
    for token in model.tokenizer().encode(text * 3).ids:
        assert matcher.compute_logit_bias()[token] and matcher.consume_token(token)


@pytest.mark.parametrize(
    ("rules", "sentence"),
    [
        ('"<think>" text "</think>" sum\ntext ::= .*', "<think>hm</think>(1)"),
        ('text "Answer:" sum\ntext ::= [a-zA-Z .]*', "So. Answer:(1)"),
        ('"/*" text "*/" root | sum\ntext ::= .*', "/* a */1"),
        (f'"{"long " * 20}" (sum | word "s")\nword ::= [a-z]+', f"{'long ' * 20}cats"),
        ('word "\\u0436" sum\nword ::= [\\u0430-\\u044f]+', "\u043d\u043e\u04361"),
        ('sum | [^\\x00-\\x7f] word "s" sum\nword ::= [a-z]+', "\u00e9cats1"),
        ('(sum ","){99} (sum | text "END" sum)\ntext ::= [a-zA-Z ]*', f"{'1,' * 99}aEND1"),
        ('(sum ","){99} (text "END" sum | sum)?\ntext ::= [a-zA-Z ]*', f"{'1,' * 99}aEND1"),
        (f'(sum ","){{9}} (word "s" | {WORDS})\nword ::= [a-z]+', f"{'1,' * 9}cats"),
        ('(sum ","){9000} word "s"\nword ::= [a-z]+', f"{'1,' * 9000}cats"),
        ('sum | (sum ","){9000} word "s"\nword ::= [a-z]+', f"{'1,' * 9000}cats"),
        (f'(sum ","){{9}} pick "s" sum\npick ::= "cat" | "cats" | {WORDS}', f"{'1,' * 9}cats1"),
    ],
    ids=lambda text: text[:30],
)
def test_no_terminal_eats_the_delimiter_that_follows_it(rules, sentence):
    lark = as_lark(f'root ::= {rules}\nsum ::= "(" sum ")" | [0-9]+')
    matcher = LLMatcher(LLTokenizer("byte"), lark, log_level=0)
    assert matcher.consume_tokens(list(sentence.encode())) and matcher.is_accepting()


def test_a_long_list_of_words_keeps_its_terminals():
    rules = f'root ::= item ("," item){{49}}\nitem ::= "(" item ")" | word\nword ::= {WORDS}'
    assert '"w599x"' in as_lark(rules)


@pytest.mark.timeout(10)
@pytest.mark.parametrize(
    "rules",
    ['"a" root', "root{99999}", "[z-a] root?", '"a"{999999999} root?', "[^\\x00-\\xff] root?"],
)
def test_a_grammar_with_no_short_sentence_is_still_converted(rules):
    assert "start:" in as_lark(f"root ::= {rules}")
