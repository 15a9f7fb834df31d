/* gdactl nccl: runs a command with gdactl's NCCL library in place of NVIDIA's or AMD's. */
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/common/print.h"

/* It is beside the dataplane's library, in a build tree as in an installation. */
static int find_folder(char folder[static PATH_MAX])
{
    char path[PATH_MAX + 32] = "";
    Dl_info dataplane;

    if (dladdr(gda_version(), &dataplane) && realpath(dataplane.dli_fname, folder)) {
        *strrchr(folder, '/') = '\0';
        snprintf(path, sizeof path, "%s/gdactl-nccl/libnccl.so.2", folder);
    }
    if (!realpath(path, folder))
        return cli_error(CLI_FAILED, "cannot find the NCCL library %s: %s", path, strerror(errno));
    *strrchr(folder, '/') = '\0';
    if (strpbrk(folder, " :;"))
        return cli_error(CLI_FAILED,
                         "the loader cannot preload from '%s': its name holds a space, : or ;",
                         folder);
    return CLI_OK;
}

enum list_end {
    AT_FRONT,
    AT_BACK,
};

static int add_to_list(const char *variable, const char *item, enum list_end end)
{
    const char *old = getenv(variable);
    char *value = NULL;

    old = old ? old : "";
    if (asprintf(&value, "%s%s%s", end == AT_FRONT ? item : old, *old ? ":" : "",
                 end == AT_FRONT ? old : item) < 0)
        return cli_error(CLI_FAILED, "out of memory");
    int failed = setenv(variable, value, 1);
    free(value);
    return failed ? cli_error(CLI_FAILED, "out of memory") : CLI_OK;
}

static int run(const struct cli_args *args)
{
    char folder[PATH_MAX], library[PATH_MAX + 16];

    GDA_TRY(find_folder(folder));
    snprintf(library, sizeof library, "%s/%s", folder,
             cli_value(args, "rccl") ? "librccl.so.1" : "libnccl.so.2");
    if (!args->command_words) {
        puts(library);
        return CLI_OK;
    }
    if (!*args->command_words)
        return cli_error(CLI_USAGE, "nccl needs a command after '--'");
    /* A preloaded library beats a program's own search path. Sanitizers must stay the first. */
    GDA_TRY(add_to_list("LD_PRELOAD", library, AT_BACK));
    /* For those that open the library by another name, such as libnccl.so. */
    GDA_TRY(add_to_list("LD_LIBRARY_PATH", folder, AT_FRONT));
    execvp(*args->command_words, args->command_words);
    return cli_error(CLI_FAILED, "cannot run '%s': %s", *args->command_words, strerror(errno));
}

static const struct cli_option options[] = {
    {"rccl", .help = "Replace AMD's librccl.so.1, and not NVIDIA's libnccl.so.2"},
    {0},
};

const struct cli_command cli_nccl = {
    .name = "nccl",
    .summary = "Run an NCCL program, or its launcher, on gdactl",
    .details = "For example: gdactl nccl -- torchrun --nproc-per-node 8 train.py\n"
               "The exit status is the command's. With no command, prints the library's path.",
    .options = options,
    .operands = {.usage = "[-- COMMAND...]", .command = true},
    .run = run,
};
