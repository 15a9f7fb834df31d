/* A libFuzzer target for the reader that READER names. Whatever loads must also map, and must
 * write YAML that reads back to the same. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/topology/view.h"
#include "ctrl/topology/map.h"
#include "ctrl/topology/read.h"
#include "tests/fuzz/fuzz.h"

static struct topo_map map, reread_map;

static void require(bool holds, const char *what, const char *detail)
{
    if (holds)
        return;
    fprintf(stderr, "%s: %s\n", what, detail);
    abort();
}

static void no_change(void *context, enum topo_change change, const char *device,
                      const char *detail)
{
    (void)context, (void)change;
    require(false, device, detail);
}

static void write_yaml(const struct topo *topo)
{
    require(topo_write_yaml(stdout, topo, NULL), "cannot write", "");
}

static void write_views(const struct topo *topo)
{
    struct view view = {.map = &map, .explain = true};

    for (size_t i = 0; i < topo->host_count; i++) {
        topo_map(&map, topo->hosts[i], NULL);
        view_table(&view);
        view_tree(&view);
        view_dot(&view);
        json_t *json = view_json(&view);
        require(json, "no JSON", topo->hosts[i]->name);
        json_decref(json);
    }
}

/* Returns what `write` prints on stdout. The caller frees it. */
static char *capture(const struct topo *topo, void (*write)(const struct topo *topo))
{
    FILE *real = stdout;
    char *text = NULL;
    size_t size = 0;

    stdout = open_memstream(&text, &size);
    require(stdout, "cannot capture the output", "");
    write(topo);
    fclose(stdout);
    stdout = real;
    require(size > 0, "nothing was printed", "");
    require(!strchr(text, '\x1b'), "an escape got through", "");
    return text;
}

static void check(const struct topo *topo)
{
    struct topo reread = {0};
    char *yaml = capture(topo, write_yaml);

    require(load_bytes(&reread.load, "reread", yaml, strlen(yaml)) && topo_read(&reread),
            reread.load.error, yaml);
    char *again = capture(&reread, write_yaml);
    require(strcmp(yaml, again) == 0, yaml, again);
    for (size_t i = 0; i < topo->host_count; i++) {
        topo_map(&map, topo->hosts[i], NULL);
        topo_map(&reread_map, reread.hosts[i], NULL);
        topo_diff(&map, &reread_map, no_change, NULL);
    }
    free(capture(topo, write_views));
    free(again);
    free(yaml);
    topo_free(&reread);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct topo topo = {0};

    if (load_bytes(&topo.load, "input", data, size) && READER(&topo))
        check(&topo);
    else
        require(topo.load.failed, "refused with no error", "");
    topo_free(&topo);
    return 0;
}
