/* Dispatch: writes this rank's tokens to its outbox or to their receivers, and gathers its rows. */
#pragma once

#include "devkernels/experts/gather.h"

GDA_DEVICE uint64_t gda_own_outbox_at(const struct gda_experts_shape *shape,
                                      struct gda_experts_step step)
{
    return gda_half_at(shape, step) + shape->outboxes_at;
}

/* Makes fp8 of tokens. A record is a token's row, if `keeps`, and then its scales. With `fanout`,
 * the row also goes to each of the token's targets in shared memory. */
GDA_DEVICE void gda_convert_rows(const struct gda_dispatch_call *call, struct gda_interval own,
                                 char *records, bool keeps, uint32_t fanout)
{
    const unsigned batch = GDA_ADJACENT < GDA_GROUP_VECTORS ? 4 : 1,
                   parts = GDA_GROUP_VECTORS / GDA_ADJACENT;
    uint32_t width = call->shape.hidden / (8 * GDA_ADJACENT), end = own.end * width;

    GDA_NO_UNROLL
    for (uint32_t base = own.begin * width; base < end; base += batch * gda_block().size) {
        struct gda_vector held[4][GDA_ADJACENT];
        GDA_EACH_OF (i, batch) {
            uint32_t at = base + i * gda_block().size + gda_block().rank;
            GDA_EACH_OF (j, GDA_ADJACENT)
                held[i][j] = gda_vector_take(call->send, (uint64_t)at * GDA_ADJACENT + j, at < end);
        }
        uint32_t next = base + batch * (gda_block().size + gda_block().rank);
        if (next < end)
            gda_prefetch(call->send + (uint64_t)next * GDA_ADJACENT * 16);
        GDA_EACH_OF (i, batch) {
            uint32_t at = base + i * gda_block().size + gda_block().rank;
            uint32_t most =
                gda_largest_in_group(gda_magnitude_of(GDA_BFLOAT16, held[i], GDA_ADJACENT));
            if (at >= end)
                continue;
            uint32_t token = gda_divide(at / parts, call->shape.per_group),
                     column = at - token * width;
            char *record = records + (uint64_t)token * call->record_bytes;
            char *const *targets =
                gda_experts_smem()->routing.targets + (token - own.begin) * fanout;
            struct gda_scale scale = gda_scale_for(gda_float_of(most << 16), call->rounds);
            GDA_EACH_OF (j, GDA_ADJACENT / 2) {
                uint64_t low =
                    gda_fp8_of(gda_values_of(GDA_BFLOAT16, held[i][2 * j]), scale.factor);
                uint64_t high =
                    gda_fp8_of(gda_values_of(GDA_BFLOAT16, held[i][2 * j + 1]), scale.factor);
                uint32_t to = column * (GDA_ADJACENT / 2) + j;
                if (keeps)
                    gda_vector_store(record, to, gda_vector_from(low, high));
                for (uint32_t k = 0; k < fanout; k++)
                    if (targets[k])
                        gda_vector_store(targets[k], to, gda_vector_from(low, high));
            }
            if (column % parts == 0)
                ((float *)(record + call->row_bytes))[column / parts] = scale.scale;
        }
    }
}

/* The same for any call. */
GDA_DEVICE void gda_write_tokens(const struct gda_dispatch_call *call, struct gda_experts_step step,
                                 struct gda_interval own, bool keeps, uint32_t fanout)
{
    const struct gda_experts_shape *shape = &call->shape;
    char *records = shape->window.base + gda_own_outbox_at(shape, step) + shape->rows_at;
    uint32_t groups = shape->hidden / GDA_SCALE_VALUES;

    if (call->fp8 && !call->send_scales) {
        gda_convert_rows(call, own, records, keeps, fanout);
        return;
    }
    GDA_EACH_ROW (token, own.begin, keeps ? own.end : 0)
        gda_copy_row(records + (uint64_t)token * call->record_bytes,
                     call->send + (uint64_t)token * call->row_bytes, call->row_bytes,
                     GDA_KEEP_TARGET);
    GDA_EACH_ROW (token, own.begin, fanout ? own.end : 0)
        for (uint32_t k = 0; k < fanout; k++) {
            char *target = gda_experts_smem()->routing.targets[(token - own.begin) * fanout + k];
            if (target)
                gda_copy_row(target, call->send + (uint64_t)token * call->row_bytes,
                             call->row_bytes, GDA_KEEP_SOURCE);
        }
    if (!call->send_scales)
        return;
    GDA_EACH (at, own.begin * groups, own.end * groups) {
        uint32_t token = gda_divide(at, call->shape.per_group);
        char *record = records + (uint64_t)token * call->record_bytes;
        ((float *)(record + call->row_bytes))[at - token * groups] = call->send_scales[at];
    }
}

GDA_DEVICE int gda_relay_of(const struct gda_experts_shape *shape, int64_t id)
{
    const struct gda_route *route =
        gda_route_to(shape, id < 0 ? 0 : (uint32_t)id / shape->rank_experts);
    return id < 0 || route->masked ? -1 : route->relay;
}

/* Puts a part of the outbox to the same place in a relay's copy. */
GDA_DEVICE void gda_put_outbox(const struct gda_experts_shape *shape, struct gda_experts_step step,
                               uint32_t relay, uint64_t at, uint64_t bytes)
{
    at += gda_own_outbox_at(shape, step);
    gda_put_to(shape, relay, at + gda_route_to(shape, relay)->relay_copy * shape->outbox_bytes, at,
               bytes);
}

/* Puts each of the block's tokens once to each relay that needs it. */
GDA_OUTLINED void gda_put_records(const struct gda_dispatch_call *call,
                                  struct gda_experts_step step, struct gda_interval own)
{
    const struct gda_experts_shape *shape = &call->shape;

    GDA_EACH (entry, own.begin * shape->top_k, own.end * shape->top_k) {
        int relay = gda_relay_of(shape, call->ids[entry]);
        bool wanted = relay >= 0;
        for (uint32_t earlier = entry - entry % shape->top_k; wanted && earlier < entry; earlier++)
            wanted = gda_relay_of(shape, call->ids[earlier]) != relay;
        if (wanted)
            gda_put_outbox(shape, step, (uint32_t)relay,
                           shape->rows_at + (uint64_t)(entry / shape->top_k) * call->record_bytes,
                           call->record_bytes);
    }
}

GDA_OUTLINED void gda_put_routing(const struct gda_dispatch_call *call,
                                  struct gda_experts_step step)
{
    const struct gda_experts_shape *shape = &call->shape;
    uint64_t listed = gda_experts_smem()->routing.starts[shape->buckets];

    GDA_EACH (peer, 0, (uint32_t)shape->comm.size) {
        if (!gda_is_other(shape, peer) || gda_route_to(shape, peer)->relay != (int)peer)
            continue;
        gda_put_outbox(shape, step, peer, 0, shape->order_at + listed * sizeof(uint32_t));
        if (call->weights || shape->by_rank)
            gda_put_outbox(shape, step, peer, shape->choices_at,
                           (uint64_t)call->tokens * shape->top_k * sizeof(struct gda_choice));
    }
}

GDA_DEVICE bool gda_dispatch_send(const struct gda_dispatch_call *call,
                                  struct gda_experts_step step)
{
    const struct gda_experts_shape *shape = &call->shape;
    struct gda_interval own = gda_share_of(step.worker, call->tokens);
    char *outbox = shape->window.base + gda_own_outbox_at(shape, step);

    if (!step.offers)
        gda_write_tokens(call, step, own, true, 0);
    gda_status status = gda_count_entries(call, own)
                            ? gda_step_fails(shape, step, GDA_ERR_INVALID, GDA_MISMATCH_NONE, 0)
                            : GDA_OK;
    if (!gda_block_succeeds(&shape->comm, status))
        return false;
    if (!shape->all_mapped)
        gda_put_records(call, step, own);
    gda_place_entries(call, own, outbox);
    if (step.worker.index == 0) {
        GDA_EACH (bucket, 0, shape->buckets + 1)
            ((uint32_t *)(outbox + sizeof(struct gda_outbox_head)))[bucket] =
                gda_experts_smem()->routing.starts[bucket];
        if (gda_block().rank == 0) {
            struct gda_outbox_head head = {gda_stamp_of(step), call->weights != NULL};
            *(struct gda_outbox_head *)outbox = head;
            ((struct gda_handle_head *)call->handle)->tokens = call->tokens;
        }
    }
    if (shape->flagged) {
        gda_flag_sent(shape, step);
    } else if (gda_sent_last(shape, step)) {
        if (!shape->all_mapped)
            gda_put_routing(call, step);
        gda_announce(shape, step);
    }
    return true;
}

/* For a rank that has made an offer: writes its tokens to the others that have, and to its outbox
 * for the rest. Returns false after a fault. */
GDA_DEVICE bool gda_deliver_tokens(const struct gda_dispatch_call *call,
                                   struct gda_experts_step step)
{
    const struct gda_experts_shape *shape = &call->shape;
    struct gda_experts_smem *smem = gda_experts_smem();
    struct gda_interval own = gda_share_of(step.worker, call->tokens);
    uint32_t top_k = shape->top_k;
    bool keeps = gda_any_rank(shape, false);

    if (!gda_block_succeeds(&shape->comm, gda_place_rows(call, step)))
        return false;
    GDA_NO_UNROLL
    while (own.begin < own.end) {
        struct gda_interval some = {own.begin,
                                    gda_least(own.end, own.begin + GDA_COMBINE_ENTRIES / top_k)};
        GDA_EACH (entry, some.begin * top_k, some.end * top_k) {
            struct gda_entry_slot slot = gda_slots_of(shape, call->handle)[entry];
            uint32_t bucket = (uint32_t)slot.bucket;
            char *rows = slot.bucket < 0 || slot.repeats
                             ? NULL
                             : smem->offers[bucket / shape->rank_buckets].rows;
            smem->routing.targets[entry - some.begin * top_k] =
                rows ? rows + (uint64_t)(smem->routing.other[bucket] + slot.index) * call->row_bytes
                     : NULL;
        }
        gda_sync(gda_block());
        gda_write_tokens(call, step, some, keeps, top_k);
        gda_sync(gda_block());
        own.begin = some.end;
    }
    gda_flags_store(gda_flags_of(shape, step, 1), step.worker, 0, GDA_RELEASE);
    return true;
}

/* After a fault every count is 0, so that the stream's next kernels stay within their buffers. */
GDA_DEVICE void gda_dispatch_receive(const struct gda_dispatch_call *call,
                                     struct gda_experts_step step, bool sent)
{
    const struct gda_experts_shape *shape = &call->shape;
    bool arrived = sent && gda_await_ranks(shape, step);

    if (arrived)
        gda_report_idle(&call->grid, step.worker);
    if (arrived && step.offers)
        arrived = gda_deliver_tokens(call, step);
    if (arrived && gda_any_rank(shape, true))
        arrived = gda_flags_await(gda_flags_of(shape, step, 1), GDA_AWAIT_OFFERING);
    GDA_NO_UNROLL
    while (!gda_block_succeeds(&shape->comm, gda_count_rows(call, step, arrived)))
        arrived = false;
    gda_gather_share(call, step);
    gda_write_ranges(call, step);
    if (!call->recv_ids)
        return;
    uint32_t rows = gda_experts_smem()->routing.starts[shape->buckets];
    struct gda_interval spare = gda_share_of(step.worker, (call->capacity - rows) * shape->top_k);
    GDA_EACH (at, spare.begin, spare.end)
        call->recv_ids[(uint64_t)rows * shape->top_k + at] = -1;
}

GDA_DEVICE void gda_dispatch_run(const struct gda_dispatch_call *call, struct gda_worker worker)
{
    enum gda_call_kind kind = call->rounds ? GDA_KIND_FP8_ROUNDED
                              : call->fp8  ? GDA_KIND_FP8
                                           : GDA_KIND_BFLOAT16;
    struct gda_experts_step step =
        gda_step_begin(&call->shape, &call->grid, worker, call->phases, kind);
    const uint64_t *fault = call->shape.comm.wait.abort_flag;

    step.offers = gda_offer_rows(&call->shape, step, call->offered, call->capacity);
    bool sent = call->phases & GDA_PHASE_SEND ? gda_dispatch_send(call, step)
                                              : !gda_arch_any(gda_block(), gda_arch_load(fault));

    if (call->phases & GDA_PHASE_RECEIVE)
        gda_dispatch_receive(call, step, sent);
}
