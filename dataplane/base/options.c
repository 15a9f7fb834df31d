/* Reads an option struct that may be older or newer than this library's. */
#include "dataplane/base/options.h"

#include <string.h>

gda_status gda_options_copy(void *ours, size_t size, const void *theirs, const char *name)
{
    size_t given = theirs ? *(const size_t *)theirs : 0;

    memset(ours, 0, size);
    if (given < sizeof given || given > 4096)
        return gda_fail(GDA_ERR_INVALID, "pass a %s whose struct_size is sizeof(%s)", name, name);
    for (size_t i = size; i < given; i++)
        if (((const char *)theirs)[i])
            return gda_fail(GDA_ERR_UNSUPPORTED, "%s sets a field that is newer than gdactl %s",
                            name, GDA_VERSION);
    memcpy(ours, theirs, given < size ? given : size);
    return GDA_OK;
}
