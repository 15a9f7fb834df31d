/* TRANSITIONAL */
#include "cli/doctor/hosts.h"
#include "cli/topology/hosts.h"
