/* Makes a setting's flag from its row in the table of settings. */
#include "cli/common/setting_flags.h"

void cli_add_setting_flag(struct cli_option *options, const struct setting *setting)
{
    while (options->name)
        options++;
    *options = (struct cli_option){setting->name, setting->letter,  setting->value,
                                   setting->help, setting->choices, setting->type == SETTING_FILE};
}
