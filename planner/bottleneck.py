"""What holds a candidate back, in words."""

from ..costs.model import StepLoad
from .layout import remote_ffn_round
from .question import Question
from .screen import Candidate


def bottleneck(question: Question, candidate: Candidate) -> str:
    rating, layout, traffic = candidate.rating, candidate.layout, question.traffic
    prefill, decode = layout.prefill, layout.decode
    decoding = StepLoad.decoding(rating.batch, traffic.context, layout.draft + 1)
    prefill_busy = rating.prefill_need / layout.prefill_workers
    decode_is_busier = rating.decode_need > prefill_busy * layout.decode_workers

    if decode and layout.moves_kv:
        if not decode_is_busier:
            rows = min(traffic.prompt, prefill.limits.chunk)
            chunk = StepLoad().with_sequence(rows, traffic.prompt)
            return f"the prefill pool, by {prefill.timing.bound_by(chunk)}"
        if rating.is_link_bound:
            return "the link, by KV"
        return f"the decode pool, by {decode.timing.bound_by(decoding)}"
    timing = prefill.timing
    if decode and layout.path == "attention":
        each = remote_ffn_round(question, timing, decode.timing, decoding)
        if each.crossing > max(each.attention, each.ffn):
            return "the link, by activations"
        timing = timing.attention
    if decode and decode_is_busier:
        work = "drafting" if layout.path == "draft" else "feed-forward layers"
        return f"the decode pool, by {work}"
    if traffic.prompt * prefill.timing.roofline.row > rating.prefill_need / 2:
        return "the prefill pool, by reading prompts"
    return f"the prefill pool, by {timing.bound_by(decoding)}"
