"""What holds a plan back: the cause of the limit that it misses, or else of its capacity."""

from math import ceil, inf

from ...costs.model import StepLoad
from ...costs.remote import tokens_per_round
from ..layout import lone_prefill, remote_ffn_round
from ..question import Question
from ..screen import Rating
from ..simulation.prediction import Prediction
from .wording import counted

_FULL = 0.75  # Of the requests that KV memory holds, those that decode. The rest are in prefill.


def bottleneck(question: Question, rating: Rating, plan: Prediction) -> str:
    layout, traffic = plan.layout, question.traffic
    prefill, helper = layout.prefill, layout.decode
    decoder, decoders = layout.decoding_pool
    open_requests = ceil((traffic.users or plan.users) / decoders)  # For each worker.
    streaming = plan.throughput / (plan.speed or inf) / decoders  # By Little's law.
    batch, room = max(1, round(streaming)), decoder.room(traffic)
    load = StepLoad.decoding(batch, traffic.context, layout.draft + 1)
    round_seconds = decoder.round_seconds(batch, traffic.context, layout.draft)
    prompt = lone_prefill(question, layout)
    timing = decoder.timing.attention if layout.path == "attention" else decoder.timing
    prefill_bound = prefill.timing.bound_by(prompt.mean_chunk)
    in_prefill = f"{prefill_bound} in prefill"
    if helper and prefill.holds == "attention":
        chunk = remote_ffn_round(question, prefill.timing, helper.timing, prompt.mean_chunk)
        if chunk.crossing > max(chunk.attention, chunk.ffn):
            in_prefill = "sending prompts' activations over the link"
        elif chunk.ffn > chunk.attention:
            in_prefill = "prompts' feed-forward layers in the decode pool"
    kv_memory = f"KV memory, which holds {counted(room, 'request')} on a worker"
    in_decode = f"{timing.bound_by(load)} in decode"
    kv_link = "sending KV over the link"

    # A limit that is missed even with no queue.
    missed = {miss.limit for miss in plan.missed}
    if "ttft" in missed and prompt.seconds > question.ttft_limit:
        return in_prefill
    if helper and layout.path == "attention":
        each = remote_ffn_round(question, prefill.timing, helper.timing, load)
        if each.crossing > max(each.attention, each.ffn):
            return "sending activations over the link"
    if "tbt" in missed and not plan.is_overloaded:
        if round_seconds > question.tbt_limit:
            return in_decode
        if layout.moves_kv and rating.gap > max(question.tbt_limit, 4 * round_seconds):
            return kv_link

    # What requests queue for.
    if room < open_requests and streaming >= _FULL * room:
        return kv_memory
    if "ttft" in missed and streaming >= open_requests / 2:  # Most have been admitted.
        return f"queueing behind other prompts, whose prefill is bound by {prefill_bound}"

    # What takes most of the busier pool's time.
    helper_is_busier = (
        rating.decode_need * layout.prefill_workers > rating.prefill_need * layout.decode_workers
    )
    if layout.moves_kv:
        if not helper_is_busier:
            return in_prefill
        if rating.is_link_bound:
            return kv_link
    elif helper and helper_is_busier:
        return (
            f"{'drafting' if layout.path == 'draft' else 'feed-forward layers'} in the decode pool"
        )
    else:
        rounds = traffic.output / tokens_per_round(question.acceptance, layout.draft)
        if prompt.seconds > rounds * round_seconds / batch:
            return in_prefill
    return kv_memory if room == rating.batch and not traffic.is_given else in_decode
