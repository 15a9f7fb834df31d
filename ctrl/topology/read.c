/* Tells a topology file's format from its content, and calls that format's reader. */
#include "ctrl/topology/read.h"

#include <string.h>

#include "ctrl/files/text.h"
#include "ctrl/topology/paste.h"

/* What people paste in place of a topology. */
static const struct {
    const char *mark, *cause;
} mistakes[] = {
    {"&lt;system", "this XML is escaped as HTML; copy it from the page as it is shown"},
    {"<pci busid", "this is a part of NCCL's XML; paste all of it, from <system> on"},
    {"LINK TYPE TABLE", "this is amd-smi's output; give that of rocm-smi --showtopo"},
    {"| NVIDIA-SMI ", "this is nvidia-smi's summary; give the output of nvidia-smi topo -m"},
    {"CPU Affinity", "no row follows this header of nvidia-smi topo -m; paste the whole matrix "
                     "with its line breaks, and without wrapping"},
};

/* Whether the place, which may be NULL, is outside of YAML's comments and strings. */
static bool is_pasted(const char *text, const char *at)
{
    const char *before = at ? memrchr(text, '\n', (size_t)(at - text)) : NULL;

    return at && !paste_is_yaml(before ? before + 1 : text, at);
}

static char *find_fence(char *text, const char *from)
{
    char *found = from == text && text_starts(text, "```") ? text : strstr(from, "\n```");

    return found ? found + (*found == '\n') : NULL;
}

static void blank(char *from, const char *to)
{
    for (; from < to; from++)
        *from = *from == '\n' ? '\n' : ' ';
}

/* Blanks all that is around Markdown's one block of code, and a prompt on its first line. No YAML
 * has a fence at the start of a line. Lines keep their numbers. */
static void blank_around_yaml(char *text)
{
    char *open = find_fence(text, text), *close = open ? find_fence(text, open + 1) : NULL;

    if (close && !find_fence(text, close)) {
        blank(text, strchr(open, '\n'));
        blank(close, strchr(close, '\0'));
    }
    text += strspn(text, " \n");
    if (text_starts(text, "$ "))
        blank(text, strchrnul(text, '\n'));
}

static bool read_yaml_or_explain(struct topo *topo)
{
    struct load *load = &topo->load;

    blank_around_yaml(load->text);
    if (topo_read_yaml(topo))
        return true;
    for (size_t i = 0; topo->host_count == 0 && i < sizeof(mistakes) / sizeof(*mistakes); i++) {
        const char *at = strstr(load->text, mistakes[i].mark);
        if (!is_pasted(load->text, at))
            continue;
        load->failed = false;
        *load->error = '\0';
        return load_fail(load, load_position(load, (size_t)(at - load->text)), "%s",
                         mistakes[i].cause);
    }
    return false;
}

bool topo_read(struct topo *topo)
{
    const char *text = topo->load.text + strspn(topo->load.text, " \t\n");
    const char *root = topo_find_xml(text);
    bool markup = text[0] == '<' && text[1] != '<';

    /* A matrix may be pasted inside HTML, or in the comment of an XML file. */
    if (!(markup && root) && topo->load.size <= (size_t)TOPO_MAX_DUMP_MIB << 20) {
        if (topo_is_rocm_smi(text))
            return topo_read_rocm_smi(topo);
        if (topo_is_smi(text))
            return topo_read_smi(topo);
    }
    return markup || is_pasted(text, root) ? topo_read_xml(topo) : read_yaml_or_explain(topo);
}

bool topo_read_file(struct topo *topo, const char *path)
{
    return load_file(&topo->load, path) && topo_read(topo);
}
