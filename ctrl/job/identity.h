/* TRANSITIONAL */
#include "ctrl/client/identity.h"
