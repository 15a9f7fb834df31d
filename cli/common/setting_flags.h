/* The flags of the settings. */
#pragma once

#include "cli/common/command.h"
#include "ctrl/client/settings.h"

/* Appends the setting's flag to a table that has room for it. */
void cli_add_setting_flag(struct cli_option *options, const struct setting *setting);
