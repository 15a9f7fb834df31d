/* Starts a job without its dead hosts, and passes the list of them from the launcher to the ranks.
 */
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "cli/bench/pairs/pairs.h"
#include "cli/common/print.h"
#include "cli/common/source.h"
#include "cli/launch/fanout.h"
#include "ctrl/files/text.h"

/* A JSON list of [host, first rank, ranks, why]. */
#define VARIABLE "GDACTL_DEAD_HOSTS"

bool pairs_lacks_hosts(void)
{
    return getenv(VARIABLE);
}

static gda_status add_ranks(json_t *host, struct pairs_identity **absent, int *count)
{
    const char *name, *why;
    int first, ranks;

    if (json_unpack(host, "[siis]", &name, &first, &ranks, &why) != 0 || first < 0 || ranks < 1 ||
        first > GDA_MAX_RANKS || ranks > GDA_MAX_RANKS - *count)
        return GDA_FAIL(GDA_ERR_INVALID, VARIABLE " is for gdactl alone to set");
    struct pairs_identity *more = reallocarray(*absent, (size_t)*count + ranks, sizeof *more);
    if (!more)
        return gda_out_of_memory();
    *absent = more;
    for (int i = 0; i < ranks; i++) {
        struct pairs_identity *rank = &more[(*count)++];
        *rank = (struct pairs_identity){first + i, .gpu = -1};
        text_append(rank->host, sizeof rank->host, "%s", name);
        text_append(rank->error, sizeof rank->error, "%s", why);
    }
    return GDA_OK;
}

gda_status pairs_absent_ranks(struct pairs_identity **absent, int *count)
{
    const char *text = getenv(VARIABLE);
    json_t *hosts = text ? json_loads(text, 0, NULL) : NULL;
    gda_status status = GDA_OK;

    for (size_t i = 0; status == GDA_OK && i < json_array_size(hosts); i++)
        status = add_ranks(json_array_get(hosts, i), absent, count);
    json_decref(hosts);
    if (status != GDA_OK)
        free(*absent);
    return status;
}

static json_t *list_dead_hosts(const struct plan *plan, const struct plan_host *planned)
{
    json_t *list = json_array();

    for (const struct dead_host *dead = plan->dead; dead < plan->dead + plan->dead_count; dead++) {
        char why[PAIRS_WHY] = "";

        while (planned->name != dead->name)
            planned++;
        text_append(why, sizeof why, "%s", dead->failure);
        json_array_append_new(list, json_pack("[oiio]", cli_json_text(plan_bare_name(dead->name)),
                                              planned->first, dead->ranks, cli_json_text(why)));
    }
    return list;
}

int pairs_launch(struct plan *plan)
{
    struct load *load = &plan->job->load;
    size_t bytes = (size_t)plan->host_count * sizeof *plan->hosts;
    struct plan_host *planned = load_alloc(load, bytes);

    if (!planned)
        return source_failed(load);
    memcpy(planned, plan->hosts, bytes);
    GDA_TRY(fanout_drop_dead_hosts(plan));
    if (plan->dead_count) {
        json_t *list = list_dead_hosts(plan, planned);
        char *text = json_dumps(list, JSON_COMPACT | JSON_ENSURE_ASCII);

        json_decref(list);
        if (!text)
            return cli_error(CLI_FAILED, "out of memory");
        words_format(load, &plan->env, VARIABLE "=%s", text);
        free(text);
    }
    /* A host may also die during the run. */
    plan->job->shrink = true;
    return load->failed ? source_failed(load) : launcher_run(plan, NULL);
}
