/* Builds JSON strings from users' text, and prints documents. */
#include "cli/common/json.h"

#include <stdlib.h>
#include <string.h>

#include "cli/common/command.h"
#include "cli/common/print.h"
#include "ctrl/files/text.h"

const char *const cli_table_or_json[] = {"table", "json", NULL};

json_t *cli_json_text(const char *text)
{
    char *copy = text ? strdup(text) : NULL;

    if (!copy)
        return text ? NULL : json_null();
    text_repair(copy);
    json_t *string = json_string(copy);
    free(copy);
    return string;
}

json_t *cli_json_list(const char *text)
{
    json_t *list = json_array();
    char *copy = strdup(text), *rest = NULL;

    for (char *item = copy ? strtok_r(copy, ",", &rest) : NULL; item;
         item = strtok_r(NULL, ",", &rest))
        json_array_append_new(list, cli_json_text(item));
    free(copy);
    return list;
}

int cli_print_json(json_t *document, int status)
{
    if (!document)
        return cli_error(CLI_FAILED, "out of memory");
    json_dumpf(document, stdout, CLI_JSON_FLAGS);
    putchar('\n');
    json_decref(document);
    return status;
}
