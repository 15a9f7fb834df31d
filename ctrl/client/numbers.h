/* TRANSITIONAL */
#include "ctrl/client/settings.h"
