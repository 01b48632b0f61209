"""Whether a model's head is really tied to its embeddings, which only its weights can tell."""

import hashlib
from dataclasses import replace

from ...checkpoint.files import Checkpoint
from ...checkpoint.store import memo
from ..models.families.llama import EMBEDDINGS, HEAD


def with_stored_head(checkpoint: Checkpoint) -> Checkpoint:
    """Untied if the files hold a head that differs from the embeddings, as in transformers.

    The result is for loading. The router reads no weights, so it knows the model by the identity
    of `checkpoint`; KV does not depend on the head.
    """
    if not (config := checkpoint.config).tied_head or config.pooling:
        return checkpoint
    parameters = config.parameters and config.parameters + config.vocab_size * config.hidden_size
    untied = replace(checkpoint, config=replace(config, tied_head=False, parameters=parameters))
    digest = hashlib.sha256(checkpoint.identity["weights"].encode()).hexdigest()[:32]
    answer = memo(f"{digest}.head-v1", lambda: "own" if _has_own_head(checkpoint) else "tied")
    return untied if answer == "own" else checkpoint


def _has_own_head(checkpoint: Checkpoint) -> bool:
    reader = checkpoint.reader()
    embeddings = reader.shape(EMBEDDINGS) or reader.shape(EMBEDDINGS.removeprefix("model."))
    if not (embeddings and reader.shape(HEAD)):
        return False

    from ..quantization.tensors import Tensors  # It imports torch, which most starts do without.

    tensors = Tensors(checkpoint)
    shape = checkpoint.config.vocab_size, checkpoint.config.hidden_size
    return not tensors.part(HEAD, *shape).equal(tensors.part(EMBEDDINGS, *shape))
