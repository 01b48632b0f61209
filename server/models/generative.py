"""A model that generates text: its templates and grammars, its drafter, and what trains that."""

from collections import deque
from contextlib import suppress
from dataclasses import replace

from ...bridge.messages.base import Message
from ...bridge.messages.membership import Deployment
from ...bridge.transport import Transport
from ...checkpoint.config import CheckpointError
from ...checkpoint.files import Checkpoint, check_drafter, find
from ...checkpoint.learned import DrafterStore, check_trainable, key_of
from ...learning.general import PROMPTS
from ..api.request import Preprocessor
from ..errors import ApiError
from ..learning.general_answers import GeneralAnswers
from ..learning.learner import Learner
from ..learning.trainer_process import TrainerProcess, TrainerSettings
from ..routing.placement import Path, contexts_of, usual_placement
from ..text.grammars import GrammarBuilder
from ..text.prompts import PromptEncoder
from ..text.vocabulary import Vocabulary
from .base import ModelSettings, ServedModel, model_name


class GenerativeModel(ServedModel):
    def __init__(self, settings: ModelSettings, transport: Transport, traces: bool) -> None:
        target = find(settings.model, in_transformers=settings.in_transformers)
        deployment, drafter = _deploy(settings, target, traces)
        super().__init__(settings, target, drafter, deployment, transport)
        self.choices: deque[tuple[Path, str]] = deque(maxlen=20)  # Recent paths, and why.
        vocabulary = Vocabulary(target)
        self._preprocessor = Preprocessor(
            vocabulary,
            PromptEncoder(target, vocabulary, settings.chat_template, settings.tool_call_parser),
            GrammarBuilder(vocabulary),
            0,
            defaults=target.sampling_defaults(),
            clamps_max_tokens=settings.clamps_max_tokens,
        )
        trainer = settings.trainer
        self.learner = trainer and drafter and self._learner(trainer, drafter, transport)

    @property
    def can_serve(self) -> bool:
        return usual_placement(self.registry, self.settings.path) is not None

    @property
    def context(self) -> int:
        return self.preprocessor(self.settings.path).context

    def preprocessor(self, path: Path | None) -> Preprocessor:
        """With the context lengths of the workers that serve `path` now."""
        sizes = contexts_of(self.registry, path)
        context = max(sizes, default=self.settings.max_context or self.target.config.context)
        return replace(self._preprocessor, context=context, worker_contexts=sizes)

    def hear(self, peer: str, message: Message, now: float) -> None:
        super().hear(peer, message, now)
        if self.learner and peer in self.registry.workers:
            self.learner.hear(peer, message, now)

    def _learner(
        self, settings: TrainerSettings, drafter: Checkpoint, transport: Transport
    ) -> Learner:
        store, target = DrafterStore(key_of(self.target, drafter)), self.target.shared_name
        store.create(target)
        arguments = store.key, target, drafter.shared_name, drafter.revision or ""
        prompts = [self._general_prompt(text) for text in PROMPTS]
        return Learner(
            store,
            TrainerProcess(settings, arguments),
            GeneralAnswers(self.dispatcher, prompts, self.settings.path),
            self.dispatcher,
            transport,
            self.metrics,
        )

    def _general_prompt(self, text: str) -> list[int]:
        prompts = self._preprocessor.prompts
        with suppress(ApiError):  # A base model has no chat template.
            return prompts.chat([{"role": "user", "content": text}], [], {})[0]
        return prompts.text(text)[0]


def _deploy(
    settings: ModelSettings, target: Checkpoint, traces: bool
) -> tuple[Deployment, Checkpoint | None]:
    if settings.path == "attention" and not target.config.is_native:
        raise CheckpointError(
            f"{target.name} runs through transformers, so its feed-forward layers cannot run on "
            "other workers; choose another --path"
        )
    drafter = None
    if (drafts := settings.draft_model) not in ("ngram", "none"):
        drafter = find(drafts)
        check_drafter(target, drafter)
        drafts = model_name(drafter)
    if settings.trainer:
        if not drafter:
            raise CheckpointError(
                "--learn-drafter needs a model to train; give one as --draft-model"
            )
        check_trainable(drafter)
    deployment = Deployment(
        model_name(target),
        drafts,
        settings.precision,
        settings.max_context,
        settings.tuning,
        trace=traces,
        prefix_cache=settings.prefix_cache,
        ffn_only=settings.path == "attention",
        kv_precision=settings.kv_precision,
        learns_drafter=bool(settings.trainer),
    )
    return deployment, drafter
