/* Warns of unknown GDA_ variables, and runs the command line. */
#include <string.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/common/print.h"
#include "ctrl/client/settings.h"

int main(int argc, char **argv)
{
    for (char **entry = environ; *entry; entry++)
        if (strncmp(*entry, "GDA_", 4) == 0 && !settings_know(*entry))
            cli_warn("%.*s is not a setting of gdactl, and is ignored", (int)strcspn(*entry, "="),
                     *entry);
    return cli_main(argc, argv);
}
