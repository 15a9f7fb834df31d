/* TRANSITIONAL */
#include <stdio.h>

#include "cli/common/command.h"
