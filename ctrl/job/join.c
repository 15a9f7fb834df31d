/* TRANSITIONAL */
#include "ctrl/client/join.c"
