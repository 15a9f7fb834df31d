#include "ctrl/topology/read.h"

#include <string.h>

bool topo_read(struct topo *topo)
{
    const char *text = topo->load.text + strspn(topo->load.text, " \t\n");

    if (text[0] == '<' && text[1] != '<')
        return topo_read_xml(topo);
    return topo_is_smi(text) ? topo_read_smi(topo) : topo_read_yaml(topo);
}

bool topo_read_file(struct topo *topo, const char *path)
{
    return load_file(&topo->load, path) && topo_read(topo);
}
