/* TRANSITIONAL */
#include "dataplane/base/clock.h"
#include "dataplane/base/options.h"
#include "dataplane/base/socket.h"
#include "dataplane/base/system.h"
