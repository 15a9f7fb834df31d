/* TRANSITIONAL */
#include "ctrl/client/numbers.h"
