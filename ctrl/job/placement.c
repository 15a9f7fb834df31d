/* TRANSITIONAL */
#include "ctrl/client/placement.c"
