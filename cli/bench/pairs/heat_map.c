/* The links as an SVG image: a cell for each, shaded by its part of what is typical of its kind. */
#include <math.h>
#include <sys/param.h>

#include "cli/bench/files.h"
#include "cli/bench/pairs/findings.h"

#define SIDE 640
#define LEFT 190
#define TOP 110
/* With more ranks, a cell stands for several links, and shows the worst. */
#define MOST_CELLS 128
#define MOST_LABELS 32

/* The lower is the worse. Between the two lie the links that work. */
#define SHARE_DEAD (-1.0F)
#define SHARE_UNTESTED INFINITY

struct heat_map {
    FILE *file;
    const struct pairs *pairs;
    int step, cells; /* ranks in a cell's side, and cells in the map's */
    double size;     /* of a cell */
};

struct heat_cell {
    float share;
    bool slow;
};

static void write_fill(FILE *file, float share)
{
    float lack = fmaxf(0, fminf(1, 2 * (1 - share)));

    if (share < 0 || isinf(share))
        fprintf(file, "fill=\"%s\"", share < 0 ? "#000" : "#fff");
    else
        fprintf(file, "fill=\"#%02x%02x%02x\"", (int)(198 - 10 * lack), (int)(222 - 200 * lack),
                (int)(240 - 215 * lack));
}

static struct heat_cell worst_in(const struct heat_map *map, int row, int column)
{
    const struct pairs *pairs = map->pairs;
    struct heat_cell worst = {SHARE_UNTESTED, false};

    for (int i = 0; i < map->step * map->step; i++) {
        struct pairs_ends ends = {row * map->step + i / map->step,
                                  column * map->step + i % map->step};
        if (MAX(ends.from, ends.to) >= pairs->ranks || ends.from == ends.to ||
            pairs->each[ends.from].rail != pairs->each[ends.to].rail)
            continue;
        const struct pairs_link *link = pairs_link(pairs, ends);
        struct pairs_verdict verdict = pairs_verdict(pairs, ends);
        float share = verdict.dead || !pairs_both_live(pairs, ends) ? SHARE_DEAD
                      : link->tests
                          ? link->bandwidth / pairs->levels[pairs_kind(pairs, ends)].typical
                          : SHARE_UNTESTED;
        worst = (struct heat_cell){fminf(worst.share, share), worst.slow || verdict.slow};
    }
    return worst;
}

static void draw_cell(const struct heat_map *map, int row, int column)
{
    struct heat_cell cell = worst_in(map, row, column);
    double x = LEFT + column * map->size, y = TOP + row * map->size;

    if (isinf(cell.share))
        return;
    fprintf(map->file, "<rect x=\"%.1f\" y=\"%.1f\" width=\"%.1f\" height=\"%.1f\" ", x, y,
            0.96 * map->size, 0.96 * map->size);
    write_fill(map->file, cell.share);
    fprintf(map->file,
            "%s><title>%d to %d: ", cell.slow ? " stroke=\"#000\" stroke-width=\"2\"" : "",
            row * map->step, column * map->step);
    if (cell.share < 0)
        fputs("dead", map->file);
    else
        fprintf(map->file, "%.0f%% of typical%s", 100 * cell.share, cell.slow ? ", slow" : "");
    fputs("</title></rect>\n", map->file);
}

static void draw_labels(const struct heat_map *map)
{
    int every = howmany(map->cells, MOST_LABELS);

    for (int cell = 0; cell < map->cells; cell += every) {
        double middle = (cell + 0.5) * map->size;
        fprintf(map->file,
                "<text x=\"%.1f\" y=\"%d\" text-anchor=\"middle\" font-size=\"%d\">%d</text>\n"
                "<text x=\"%d\" y=\"%.1f\" text-anchor=\"end\">",
                LEFT + middle, TOP - 8, map->pairs->ranks > 100 ? 8 : 13, cell * map->step,
                LEFT - 8, TOP + middle + 4);
        bench_svg_text(map->file, map->pairs->each[(size_t)cell * map->step].is.host);
        fprintf(map->file, " %d</text>\n", cell * map->step);
    }
}

static void draw_key(FILE *file)
{
    static const struct {
        float share;
        const char *label;
    } keys[] = {
        {1, "typical"}, {0.85F, "85%"}, {0.7F, "70%"}, {0.5F, "50% or less"}, {SHARE_DEAD, "dead"}};

    for (int i = 0; i < (int)(sizeof keys / sizeof *keys); i++) {
        fprintf(file, "<rect x=\"%d\" y=\"48\" width=\"16\" height=\"16\" ", LEFT + 110 * i);
        write_fill(file, keys[i].share);
        fprintf(file, "/><text x=\"%d\" y=\"61\">%s</text>\n", LEFT + 110 * i + 22, keys[i].label);
    }
}

void pairs_draw_heat_map(FILE *file, const struct pairs_findings *found)
{
    struct heat_map map = {file, found->pairs, .step = howmany(found->pairs->ranks, MOST_CELLS)};

    map.cells = howmany(found->pairs->ranks, map.step);
    map.size = (double)SIDE / map.cells;
    bench_svg_begin(file, LEFT + SIDE + 30, TOP + SIDE + 30);
    fprintf(file,
            "<text x=\"%d\" y=\"30\" font-size=\"17\" font-weight=\"bold\">Bandwidth from each "
            "row's rank to each column's</text>\n<text x=\"%d\" y=\"84\" fill=\"#666\">Slow links "
            "are outlined.%s</text>\n",
            LEFT, LEFT, map.step > 1 ? " A cell shows the worst of several links." : "");
    draw_key(file);
    draw_labels(&map);
    for (int row = 0; row < map.cells; row++)
        for (int column = 0; column < map.cells; column++)
            draw_cell(&map, row, column);
    fputs("</svg>\n", file);
}
