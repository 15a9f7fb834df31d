/* Each setting has one name, as a flag and as a GDA_* variable. */
#ifndef CTRL_CLIENT_SETTINGS_H
#define CTRL_CLIENT_SETTINGS_H

#include <gdactl/ctrl.h>

#define SHORTEST_LIVENESS UINT64_C(500000000)

struct setting {
    const char *name, *variable;
    /* `source` names the flag or variable in messages. The text must outlive the options. */
    gda_status (*parse)(const char *source, const char *text, gda_job_options *options);
};

/* Ends with a NULL name. */
extern const struct setting job_settings[];

/* Fills the options' zero fields from the environment. */
gda_status settings_from_environment(gda_job_options *options);

/* Whether gdactl reads the variable that a NAME=value entry sets. */
bool settings_know(const char *entry);

#endif
