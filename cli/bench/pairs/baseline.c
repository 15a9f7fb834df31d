/* Reads a saved run. Its ranks are matched by host and local rank, as their numbers may differ. */
#include <inttypes.h>
#include <jansson.h>
#include <string.h>

#include "cli/bench/pairs/pairs.h"
#include "cli/common/print.h"

struct saved_run {
    struct load load;
    json_t *ranks, *links;
    double size;
    int *matches; /* by saved rank: the rank in this run, or -1 */
};

static int match_rank(const struct saved_run *saved, const struct pairs *pairs, size_t index)
{
    const json_t *host = json_object_get(json_array_get(saved->ranks, index), "host");
    int local = 0;

    for (size_t other = 0; other < index; other++)
        local += json_equal(json_object_get(json_array_get(saved->ranks, other), "host"), host);
    for (int rank = 0; rank < pairs->ranks; rank++)
        if (pairs->each[rank].local == local &&
            strcmp(pairs->each[rank].is.host, json_string_value(host)) == 0)
            return rank;
    return -1;
}

static void read_ranks(struct saved_run *saved, const struct pairs *pairs)
{
    size_t count = json_array_size(saved->ranks);

    saved->matches = load_alloc(&saved->load, (count + 1) * sizeof *saved->matches);
    for (size_t i = 0; i < count && !saved->load.failed; i++) {
        if (!json_is_string(json_object_get(json_array_get(saved->ranks, i), "host")))
            load_fail(&saved->load, NOWHERE, "rank %zu has no host", i);
        else
            saved->matches[i] = pairs ? match_rank(saved, pairs, i) : -1;
    }
}

/* Returns how many of them this run has too. */
static size_t read_links(struct saved_run *saved, const struct pairs *pairs)
{
    double count = (double)json_array_size(saved->ranks);
    size_t matched = 0;

    for (size_t i = 0; i < json_array_size(saved->links) && !saved->load.failed; i++) {
        double from = -1, to = -1, bandwidth = 0;

        json_unpack(json_array_get(saved->links, i), "{sF sF sF}", "from", &from, "to", &to,
                    "bandwidth", &bandwidth);
        if (from < 0 || from >= count || to < 0 || to >= count || from == to || bandwidth <= 0 ||
            bandwidth > 1e9) {
            load_fail(&saved->load, NOWHERE, "link %zu needs two of the ranks and a bandwidth", i);
            break;
        }
        struct pairs_ends ends = {saved->matches[(int)from], saved->matches[(int)to]};
        if (!pairs || ends.from < 0 || ends.to < 0 ||
            pairs->each[ends.from].rail != pairs->each[ends.to].rail)
            continue;
        pairs_link(pairs, ends)->baseline = (float)bandwidth;
        matched++;
    }
    return matched;
}

static bool read_document(struct saved_run *saved, json_t *document, const struct pairs *pairs)
{
    const char *operation = json_string_value(json_object_get(document, "operation"));
    const json_t *version = json_object_get(document, "version");

    if (!operation || strcmp(operation, "pairs") != 0)
        return load_fail(&saved->load, NOWHERE, "this is not a result of 'gdactl bench pairs'");
    if (json_is_number(version) && json_number_value(version) != 1)
        return load_fail(&saved->load, NOWHERE, "its version is %g, and this gdactl reads 1",
                         json_number_value(version));
    if (!json_is_number(version) ||
        json_unpack(document, "{sF so so}", "size", &saved->size, "ranks", &saved->ranks, "links",
                    &saved->links) != 0 ||
        !json_is_array(saved->links))
        return load_fail(
            &saved->load, NOWHERE,
            "it needs the numbers 'version' and 'size', and the lists 'ranks' and 'links'");
    read_ranks(saved, pairs);
    if (!read_links(saved, pairs) && pairs)
        load_fail(&saved->load, NOWHERE, "it has no link between ranks on this job's hosts");
    return !saved->load.failed;
}

gda_status pairs_read_baseline(const struct pairs_config *config, struct pairs *pairs)
{
    struct saved_run saved = {0};
    struct load *load = &saved.load;
    json_error_t error;

    if (!config->baseline)
        return GDA_OK;
    if (load_file(load, config->baseline)) {
        json_t *document = json_loadb(load->text, load->size, 0, &error);
        if (!document)
            load_fail(load, load_position(load, (size_t)error.position - (error.position > 0)),
                      "%s; save a run with -J FILE or --format json", error.text);
        else if (read_document(&saved, document, pairs) && pairs &&
                 saved.size != (double)config->bench.last)
            cli_warn("%s was measured with --size %.0f, and this run has %" PRIu64,
                     config->baseline, saved.size, config->bench.last);
        json_decref(document);
    }
    gda_status status = load->failed ? gda_fail(GDA_ERR_INVALID, "%s", load->error) : GDA_OK;
    load_free(load);
    return status;
}
