"""The scopes and fences that the GPUs' code must have. One GPU would forgive the lack of most."""

import re
from collections.abc import Iterator
from itertools import groupby, pairwise

from listing import Function

FULL = "release acquire"

# All that each probe of one operation does, in order.
OPERATIONS = {
    "load": "load",
    "load_pair": "load",
    "load_acquire": "load acquire",
    "store": "store",
    "store_pair": "store",
    "store_release": "release store",
    "add": "store",
    "add_release": "release store",
    "cas": "store",
    "fence": "release acquire",
    "fence_acquire": "acquire",
    "publish": "release acquire store",
    "publish_pair": "release acquire store",
    "publish_reads_done": "store",
    "observe": "acquire",
    "doorbell": "store release store release",
}

# Each rule is a sequence of steps "EVENT in CALLS", where CALLS names inlined calls
# that lead to the instruction. Every step must occur, the next one must be able to follow each of
# its occurrences, and it must not need the next one before it, as it would in a loop of both.
SHARED = {
    "a signal follows its data": ["release in gda_signal_member", "store in gda_signal_member"],
    "a signal is acquired": ["load in gda_poll/gda_arch_load_acquire", "acquire in gda_poll"],
    "a fence orders puts": ["release in gda_fence/gda_arch_fence"],
    "a trigger follows its data": [
        "release in gda_ring_push/gda_prepare_publish",
        "store in gda_ring_write",
    ],
    "a free slot is acquired": ["acquire in gda_ring_push/gda_arch_load_acquire"],
    "a finished flush is acquired": ["load in gda_ring_finished", "acquire in gda_ring_finished"],
    "a doorbell follows its WQEs": [
        "store in gda_mlx5_encode",
        "release in gda_sq_commit/gda_mlx5_fence",
    ],
    "a lone put's doorbell follows its WQE": [
        "store in gda_direct_put/gda_arch_store_pair",
        "release in gda_direct_put/gda_sq_commit/gda_mlx5_fence",
        "store in gda_direct_put/gda_sq_publish/gda_sq_ring/gda_mlx5_ring/gda_arch_store_record",
    ],
    "a doorbell follows its record": [
        "store in gda_arch_store_record",
        "release in gda_mlx5_ring/gda_mlx5_fence",
        "store in gda_arch_store_register",
    ],
    "a doorbell precedes the next": [
        "store in gda_sq_ring/gda_mlx5_ring/gda_arch_store_register",
        "release in gda_sq_ring/gda_mlx5_fence",
    ],
    "the engine's doorbell follows its WQEs": [
        "release in gda_sq_ring/gda_arch_store_release",
        "release in gda_sq_ring/gda_mlx5_fence",
    ],
    "a queue on the GPU releases a host window": [
        "release in gda_direct_resolve/gda_arch_fence_nic"
    ],
    "a completion is acquired": ["load in gda_mlx5_completion", "acquire in gda_mlx5_completion"],
    "a completion is handed on": ["release in gda_sq_poll/gda_mlx5_fence"],
    "a get is acquired": ["acquire in gda_direct_finish/gda_arch_fence_acquire"],
    "a flushed GPU is acquired": ["acquire in gda_direct_flush_gpu/gda_arch_fence_acquire"],
    "a header follows the staged input": [
        "release in gda_header_release",
        "store in gda_header_send/gda_publish",
    ],
    "a header is acquired": [
        "load in gda_header_receive/gda_packets_receive",
        "acquire in gda_header_receive/gda_observe",
    ],
    "a barrier releases": ["release in gda_barrier_tell", "store in gda_barrier_tell"],
    "a barrier acquires": [
        "load in gda_barrier_wait/gda_arch_load",
        "acquire in gda_barrier_wait/gda_observe",
    ],
    "a fault precedes reuse": ["store in gda_broadcast_fault", "release in gda_broadcast_fault"],
    "a fault is read after the data": [
        "acquire in gda_fault_since_reading",
        "load in gda_fault_since_reading",
    ],
    "a piece follows its data": ["release in gda_pipe_notify/gda_arch_add_release"],
    "a piece is acquired": ["acquire in gda_pipe_test/gda_arch_load_acquire"],
}
PUBLIC_CALLS = {
    "an agent's request follows its data": ["release in gda_trigger_post/gda_arch_store_release"],
    "an agent's request is acquired": ["acquire in gda_trigger_test/gda_arch_load_acquire"],
    "gda_barrier releases": ["release in gda_barrier/gda_barrier_arrive"],
    "gda_barrier acquires other teams": ["acquire in gda_net_barrier/gda_arch_load_acquire"],
}
ALGORITHMS = {
    "a list's mark precedes its look at the gate": [
        "release in gda_list_is_revoked/gda_arch_fence"
    ],
    "a list's copies precede its mark's end": [
        "release in gda_list_leave/gda_arch_fence",
    ],
    "a list's last block releases all": [
        "release in gda_list_leave/gda_prepare_publish",
        "store in gda_list_leave/gda_publish",
    ],
    "two-shot releases its input": [
        "release in gda_two_shot_run/gda_buffers_exchange/gda_header_release"
    ],
    "two-shot releases its output": [
        "release in gda_two_shot_finish/gda_pipeline_run/gda_pipeline_once/gda_step_signal"
    ],
    "a short two-shot releases its input": ["release in gda_short_exchange/gda_header_release"],
    "a short two-shot releases its output": [
        "release in gda_two_shot_short_run/gda_team_barrier/gda_barrier_arrive"
    ],
    "a short two-shot acquires its output": [
        "acquire in gda_two_shot_short_run/gda_team_barrier/gda_barrier_wait"
    ],
    "a pipeline releases each step": ["release in gda_pipeline_control/gda_step_signal"],
    "a pipeline acquires each step": ["acquire in gda_pipeline_control/gda_step_await"],
    "registered views are acquired": ["acquire in gda_pointers_at/gda_observe"],
    "hierarchical releases each staged input": [
        "release in gda_team_reduce/gda_inter_team_barrier/gda_team_barrier/gda_barrier_arrive"
    ],
    "hierarchical releases each copied input": [
        "release in gda_team_spread/gda_inter_team_barrier/gda_team_barrier/gda_barrier_arrive"
    ],
    "hierarchical releases each result": [
        "release in gda_team_deliver/gda_inter_team_barrier/gda_team_barrier/gda_barrier_arrive"
    ],
    "a partial result is checked for faults": [
        "acquire in gda_team_reduce/gda_block_fault/gda_fault_since_reading"
    ],
    "a message between teams is acquired": ["acquire in gda_fifo_wait/gda_observe"],
    "all-to-all releases its input": ["release in gda_parts_exchange/gda_header_release"],
    # nvcc's line records give gda_pairwise_send's barrier the same callers, so it has no rule.
    "pairwise releases what it received": [
        "release in gda_pairwise_receive/gda_inter_team_barrier/gda_team_barrier/gda_barrier_arrive"
    ],
    "cleared packets are released": ["release in gda_call_end/gda_team_barrier/gda_barrier_arrive"],
}
EXPERTS = {
    "blocks are counted before a signal": ["narrow in gda_sent_last/gda_count_in_device"],
    "a block's flag is released": [
        "release in gda_flags_store/gda_prepare_publish",
        "store in gda_flags_store/gda_publish",
    ],
    "a block's flag is acquired": ["acquire in gda_flag_await/gda_arch_load_acquire"],
    "a call is signalled": ["release in gda_signal_up_to/gda_signal"],
    "a signal is acquired": ["acquire in gda_await_value/gda_wait"],
    "a rank's own rows are released": ["release in gda_announce/gda_arch_store_release"],
    "the mask is released": ["release in gda_await_ranks/gda_arch_store_release"],
    "both are acquired": ["acquire in gda_await_word/gda_arch_load_acquire"],
    "a norm's mapped input is acquired": ["acquire in gda_norm_read_headers/gda_observe"],
}

# Only the words that one GPU's own lanes share may have device scope, and its queues for a NIC.
DEVICE_SCOPE = re.compile(
    r"(gda_poll_fault|gda_ring_push|gda_sq_\w+|gda_direct_\w+|gda_mlx5_fence|gda_budget_admits"
    r"|gda_number_worker|gda_list_is_revoked|gda_list_leave)"
    r"/gda_arch_(\w+_device|reserve)/|(gda_await_warps|gda_pipeline_\w+)/gda_arch_\w+_block/"
    r"|/gda_count_in_(block|device)/|gda_sq_ring/gda_arch_fence_nic_block/"
)


def check_operations(functions: list[Function]) -> Iterator[str]:
    by_name = {function.name: function for function in functions}
    for name, expected in OPERATIONS.items():
        events = [event for each in by_name[f"probe_{name}"].code for event in each.events]
        # AMD takes two instructions for a pair.
        found = " ".join(event for event, _ in groupby(events))
        # Some of its compilers make every fence a full one.
        if found not in (expected, re.sub("release acquire|release|acquire", FULL, expected)):
            yield f"{name}: is '{found}', and should be '{expected}'"


def check_scopes(functions: list[Function]) -> Iterator[str]:
    for function in functions:
        for each in function.code:
            if "narrow" in each.events and not DEVICE_SCOPE.search(each.stack):
                yield f"system scope: {each.stack} has {each.text}"


def places(function: Function, step: str) -> set[int]:
    event, calls = step.split(" in ")
    # An instruction that the compiler has merged from two branches is known only by their caller.
    caller = calls.rpartition("/")[0]
    return {
        place
        for place, each in enumerate(function.code)
        if event in each.events
        and (f"/{calls}/" in f"/{each.stack}" or f"/{each.stack}".endswith(f"/{caller}/"))
    }


def check_rules(functions: list[Function], rules: dict[str, list[str]]) -> Iterator[str]:
    for name, steps in rules.items():
        for step in steps:
            if not any(places(function, step) for function in functions):
                yield f"{name}: there is no {step}"
        for step, following in pairwise(steps):
            for function in functions:
                sources, targets = places(function, step), places(function, following)
                # One PTX instruction may be both steps.
                if any(not targets & {at, *function.after(at)} for at in sources):
                    yield f"{name}: in {function.name}, no {following} follows the {step}"
                elif sources and not sources & function.after(0, avoiding=targets):
                    yield f"{name}: in {function.name}, the {following} comes first"
