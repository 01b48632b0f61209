"""Random sentences of a GBNF grammar, from the syntax tree that llguidance's converter makes."""

import random
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import pairwise
from math import inf

from llguidance import gbnf_to_lark as tree

_FREE_STEPS = 200  # Of one derivation. It then ends as soon as it can.
_MOST_STEPS = 20_000
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|.)")
_NAMED = {"n": "\n", "r": "\r", "t": "\t"}


class Sentences:
    """An alternative or a repetition that has never been taken goes first, so all soon occur."""

    def __init__(self, gbnf: str) -> None:
        rules = tree.GrammarParser().parse(gbnf)
        self._rules = {name: rule.alternatives for name, rule in rules.items()}
        self._chance = random.Random(0)
        self._untried: dict[int, list[tree.ASTNode]] = {}  # Children, by their parent's id.
        self._plain_ids: set[int] = set()  # Of plain literals, which need no trial.
        self._has_given_up = False
        self._shallowest: dict[int, tree.ASTNode] = {}
        alphabet = "".join(sorted({*_unescaped(gbnf), *"\t\n\r a0"}))
        # A negated class may exclude them all, but then it has a character just after one of them.
        following = "".join(chr(ord(each) + 1) for each in alphabet if each < "\ud7ff")

        @cache
        def members(character_class: str) -> list[str]:
            with suppress(re.error):  # llguidance will say what is wrong with it.
                pattern = re.compile(character_class)
                return pattern.findall(alphabet) or pattern.findall(following)
            return []

        self._members = members
        self._depths = dict.fromkeys(rules, inf)  # Of each rule's shallowest derivation.
        for _ in rules:
            before = dict(self._depths)
            for name, node in reversed(self._rules.items()):
                self._depths[name] = 1 + self._depth(node)
            if self._depths == before:
                break

    @property
    def are_varied(self) -> bool:
        """Whether every branch that was reached is in a sentence, apart from plain literals."""
        untried = {id(node) for nodes in self._untried.values() for node in nodes}
        return untried <= self._plain_ids and not self._has_given_up

    def within(self, steps: int) -> Iterator[str]:
        while steps > 0:
            text, pending, taken = "", [self._rules["root"]], 0
            while pending and taken + len(pending) + len(text) < _MOST_STEPS:
                taken += 1
                match node := pending.pop():
                    case tree.LiteralNode():
                        text += _unescaped(node.value)
                    case tree.RegexNode() if members := self._members(node.rx):
                        text += self._chance.choice(members)
                    case _:
                        pending += reversed(self._expanded(node, taken < _FREE_STEPS))
            steps -= taken + len(pending) + len(text)
            self._has_given_up |= bool(pending)
            if not pending:
                yield text

    def _expanded(self, node: tree.ASTNode, is_free: bool) -> list[tree.ASTNode]:
        if id(node) not in self._untried:
            has_choice = isinstance(node, tree.AlternativeNode | tree.RepetitionNode)
            # A long list of words may never be finished, so plain literals go last.
            options = node.children() if has_choice else []
            self._plain_ids.update(map(id, _plain_literals(options)))
            self._untried[id(node)] = sorted(options, key=lambda n: id(n) not in self._plain_ids)
        untried = self._untried[id(node)]
        match node:
            case tree.RuleRefNode():
                return [self._rules[node.name]]
            case tree.RepetitionNode():
                times = node.min_times + (3 if untried else is_free * self._chance.randrange(4))
                untried.clear()
                most = _MOST_STEPS if node.max_times is None else min(node.max_times, _MOST_STEPS)
                return [node.node] * min(times, most)
            case tree.AlternativeNode() if untried:
                return [untried.pop()]
            case tree.AlternativeNode() if is_free:
                return [self._chance.choice(node.alternatives)]
            case tree.AlternativeNode():
                if id(node) not in self._shallowest:
                    self._shallowest[id(node)] = min(node.alternatives, key=self._depth)
                return [self._shallowest[id(node)]]
            case tree.SequenceNode():
                return node.nodes
        return [node]  # A class with no known member, so this derivation never ends.

    def _depth(self, node: tree.ASTNode) -> float:
        match node:
            case tree.RuleRefNode():
                return self._depths[node.name]
            case tree.AlternativeNode():
                return min(map(self._depth, node.alternatives))
            case tree.RepetitionNode(min_times=0):
                return 0
        return max(map(self._depth, node.children()), default=0)


def _plain_literals(options: list[tree.ASTNode]) -> list[tree.ASTNode]:
    """Literals that are no prefix of another. For "cat", a greedy terminal may take "cats"."""
    literals = [(text, node) for node in options if (text := _literal(node)) is not None]
    texts = sorted({text for text, _ in literals})
    prefixes = {text for text, following in pairwise(texts) if following.startswith(text)}
    return [node for text, node in literals if text not in prefixes]


def _literal(node: tree.ASTNode) -> str | None:
    if isinstance(node, tree.SequenceNode):
        texts = [text for text in map(_literal, node.nodes) if text is not None]
        return "".join(texts) if len(texts) == len(node.nodes) else None
    return _unescaped(node.value) if isinstance(node, tree.LiteralNode) else None


def _unescaped(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if code[1:] else _NAMED.get(code, code)

    return _ESCAPE.sub(character, text)
