/* The findings as JSON, which schemas/pairs.schema.json describes. */
#include "cli/bench/pairs/findings.h"
#include "cli/common/print.h"

static json_t *rank_json(const struct pairs_findings *found, int rank)
{
    const struct pairs_rank *own = &found->pairs->each[rank];

    return json_pack("{si so so so so sb sb sb so}", "rank", rank, "host",
                     cli_json_text(own->is.host), "gpu",
                     own->is.gpu < 0 ? json_null() : json_integer(own->is.gpu), "nics",
                     cli_json_list(own->is.nics), "rail",
                     found->pairs->by_rails ? json_integer(own->rail) : json_null(), "sends_slowly",
                     pairs_rank_is_slow(found, rank, PAIRS_SENDING), "receives_slowly",
                     pairs_rank_is_slow(found, rank, PAIRS_RECEIVING), "cut_off",
                     found->ranks[rank].cut_off != NULL, "error",
                     cli_json_text(*own->is.error ? own->is.error : NULL));
}

static void add_link(const struct pairs *pairs, struct pairs_ends ends, json_t *links, json_t *dead)
{
    const struct pairs_link *link = pairs_link(pairs, ends);
    struct pairs_verdict verdict = pairs_verdict(pairs, ends);

    if (verdict.dead && ends.from < ends.to)
        json_array_append_new(dead, json_pack("{s[ii] so}", "ranks", ends.from, ends.to, "reason",
                                              cli_json_text(link->error)));
    if (verdict.dead || !link->tests)
        return;
    json_t *entry =
        json_pack("{si si ss sf sb sf si sb}", "from", ends.from, "to", ends.to, "path",
                  gda_path_name(link->path), "bandwidth", link->bandwidth, "slow", verdict.slow,
                  "latency", link->latency, "tests", link->tests, "undecided", verdict.undecided);
    if (link->baseline > 0)
        json_object_update_new(entry, json_pack("{sf sb}", "baseline", link->baseline, "regressed",
                                                verdict.regressed));
    json_array_append_new(links, entry);
}

static json_t *spread_json(struct pairs_spread spread)
{
    return json_pack("{sf sf sf}", "min", spread.least, "median", spread.median, "max",
                     spread.most);
}

static json_t *summary_json(const struct pairs_findings *found)
{
    json_t *kinds = json_array();

    for (unsigned kind = 0; kind < PAIRS_KINDS; kind++) {
        const struct pairs_summary *summary = &found->kinds[kind];
        if (summary->links)
            json_array_append_new(kinds,
                                  json_pack("{ss sb sI so so}", "path", gda_path_name(kind / 2),
                                            "between_hosts", (int)(kind % 2), "links",
                                            (json_int_t)summary->links, "bandwidth",
                                            spread_json(summary->bandwidth), "latency",
                                            spread_json(summary->latency)));
    }
    return kinds;
}

json_t *pairs_json(const struct pairs_findings *found)
{
    const struct pairs *pairs = found->pairs;
    json_t *ranks = json_array(), *links = json_array();
    json_t *dead_hosts = json_array(), *dead_links = json_array();

    for (int rank = 0; rank < pairs->ranks; rank++) {
        const struct pairs_rank *own = &pairs->each[rank];
        json_array_append_new(ranks, rank_json(found, rank));
        if (found->ranks[rank].host_dead && !own->local)
            json_array_append_new(dead_hosts,
                                  json_pack("{so so}", "host", cli_json_text(own->is.host),
                                            "reason", cli_json_text(own->is.error)));
    }
    for (struct pairs_ends ends = PAIRS_START; pairs_next(pairs, &ends);)
        add_link(pairs, ends, links, dead_links);
    return json_pack("{si ss sI sf sb so so so so so}", "version", 1, "operation", "pairs", "size",
                     (json_int_t)found->config->bench.last, "min_bandwidth", pairs->minimum,
                     "passed", !*found->failure, "summary", summary_json(found), "dead_hosts",
                     dead_hosts, "dead_links", dead_links, "ranks", ranks, "links", links);
}
