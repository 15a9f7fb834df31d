/* Tells a topology file's format from its content, and calls that format's reader. */
#include "ctrl/topology/read.h"

#include <string.h>

bool topo_read(struct topo *topo)
{
    const char *text = topo->load.text + strspn(topo->load.text, " \t\n");
    bool markup = text[0] == '<' && text[1] != '<';

    /* A matrix may be pasted inside HTML, or in the comment of an XML file. */
    bool rooted = markup && (strstr(text, "<system") || strstr(text, "<topology"));
    if (!rooted && topo->load.size <= (size_t)TOPO_MAX_DUMP_MIB << 20 && topo_is_smi(text))
        return topo_read_smi(topo);
    return markup ? topo_read_xml(topo) : topo_read_yaml(topo);
}

bool topo_read_file(struct topo *topo, const char *path)
{
    return load_file(&topo->load, path) && topo_read(topo);
}
