/* The results as an SVG image: time and bandwidth against size, beside the copy rate's limit. */
#include <math.h>

#include "cli/bench/report.h"

#define WIDTH 900
#define HEIGHT 420
#define PANEL_WIDTH 350
#define PANEL_HEIGHT 260
#define TOP 100

enum plot_style {
    LINES,
    POINTS,
};

enum series {
    FIRST,
    IN_PLACE,
    LIMIT,
};

static const char *const strokes[] = {
    [FIRST] = "stroke=\"#1f66b3\"",
    [IN_PLACE] = "stroke=\"#d9730d\"",
    [LIMIT] = "stroke=\"#666\" stroke-dasharray=\"6 4\"",
};

/* Both axes are logarithmic: sizes in powers of 2, and values in powers of 10. */
struct panel {
    FILE *file;
    const struct bench_run *run;
    bool time;
    int left;
    double smallest, largest, lowest, highest;
};

/* 0 for a row that has no place on such axes. */
static double value_of(const struct panel *panel, const struct bench_row *row, enum series series)
{
    double micros =
        series == LIMIT ? row->moved * 1e6 / panel->run->copy_rate : row->timings[series].micros;

    if (!row->size || micros <= 0)
        return 0;
    return panel->time ? micros : (double)row->size / micros / 1e3;
}

static double x_of(const struct panel *panel, double power)
{
    return panel->left +
           PANEL_WIDTH * (power - panel->smallest) / (panel->largest - panel->smallest);
}

static double y_of(const struct panel *panel, double power)
{
    return TOP + PANEL_HEIGHT * (panel->highest - power) / (panel->highest - panel->lowest);
}

/* The limit's time for a small size is far below any latency, so it runs off the panel. */
static void set_ranges(struct panel *panel)
{
    const struct bench_report *report = panel->run->report;

    panel->smallest = panel->lowest = INFINITY;
    panel->largest = panel->highest = -INFINITY;
    for (const struct bench_row *row = report->rows; row < report->rows + report->count; row++) {
        for (enum series series = FIRST; series <= LIMIT; series++) {
            double value = value_of(panel, row, series);
            if (value <= 0 ||
                (series == LIMIT && panel->time && row + 1 < report->rows + report->count))
                continue;
            panel->smallest = fmin(panel->smallest, floor(log2((double)row->size)));
            panel->largest = fmax(panel->largest, ceil(log2((double)row->size)));
            panel->lowest = fmin(panel->lowest, floor(log10(value)));
            panel->highest = fmax(panel->highest, floor(log10(value)) + 1);
        }
    }
    if (isinf(panel->smallest))
        panel->smallest = panel->largest = panel->lowest = 0, panel->highest = 1;
    panel->largest = fmax(panel->largest, panel->smallest + 1);
}

static void draw_axes(const struct panel *panel)
{
    static const char *const units[] = {"", "K", "M", "G", "T"};
    int step = (int)(panel->largest - panel->smallest) / 8 + 1;

    for (int power = (int)panel->smallest; power <= (int)panel->largest; power += step)
        fprintf(panel->file,
                "<path d=\"M%.1f %d v%d\" stroke=\"#e4e4e4\"/>"
                "<text x=\"%.1f\" y=\"%d\" text-anchor=\"middle\">%d%s</text>\n",
                x_of(panel, power), TOP, PANEL_HEIGHT, x_of(panel, power), TOP + PANEL_HEIGHT + 18,
                1 << power % 10, units[power / 10]);
    for (int power = (int)panel->lowest; power <= (int)panel->highest; power++)
        fprintf(panel->file,
                "<path d=\"M%d %.1f h%d\" stroke=\"#e4e4e4\"/>"
                "<text x=\"%d\" y=\"%.1f\" text-anchor=\"end\">%g</text>\n",
                panel->left, y_of(panel, power), PANEL_WIDTH, panel->left - 6,
                y_of(panel, power) + 4, pow(10, power));
    fprintf(panel->file,
            "<rect x=\"%d\" y=\"%d\" width=\"%d\" height=\"%d\" fill=\"none\" stroke=\"#999\"/>\n"
            "<text x=\"%d\" y=\"%d\" font-weight=\"bold\">%s</text>\n"
            "<text x=\"%d\" y=\"%d\" text-anchor=\"middle\">Size (bytes)</text>\n",
            panel->left, TOP, PANEL_WIDTH, PANEL_HEIGHT, panel->left, TOP - 10,
            panel->time ? "Time (&#181;s)" : "Size over time (GB/s)", panel->left + PANEL_WIDTH / 2,
            TOP + PANEL_HEIGHT + 40);
}

/* Each type and reduction has its own subpath. A point is a stroke of no length. */
static void draw_series(const struct panel *panel, enum series series, enum plot_style style)
{
    bool points = style == POINTS;
    const struct bench_report *report = panel->run->report;
    const struct bench_row *last = NULL;

    fprintf(panel->file, "<path fill=\"none\" %s stroke-width=\"%d\"%s d=\"", strokes[series],
            points ? 6 : 2, points ? " stroke-linecap=\"round\"" : "");
    for (const struct bench_row *row = report->rows; row < report->rows + report->count; row++) {
        double value = value_of(panel, row, series);
        if (value <= 0)
            continue;
        bool joined = !points && last && last->type == row->type && last->op == row->op;
        fprintf(panel->file, "%c%.1f %.1f%s", joined ? 'L' : 'M',
                x_of(panel, log2((double)row->size)), y_of(panel, log10(value)),
                points ? "h0" : "");
        last = row;
    }
    fputs("\"/>\n", panel->file);
}

static void draw_panel(struct panel panel)
{
    set_ranges(&panel);
    draw_axes(&panel);
    fprintf(panel.file,
            "<clipPath id=\"p%d\"><rect x=\"%d\" y=\"%d\" width=\"%d\" height=\"%d\"/></clipPath>\n"
            "<g clip-path=\"url(#p%d)\">\n",
            panel.left, panel.left, TOP, PANEL_WIDTH, PANEL_HEIGHT, panel.left);
    draw_series(&panel, LIMIT, LINES);
    fputs("</g>\n", panel.file);
    if (panel.run->config->op.kind == BENCH_COLLECTIVE) {
        draw_series(&panel, IN_PLACE, LINES);
        draw_series(&panel, IN_PLACE, POINTS);
    }
    draw_series(&panel, FIRST, LINES);
    draw_series(&panel, FIRST, POINTS);
}

static void draw_heading(FILE *file, const struct bench_run *run)
{
    const struct bench_device *device = &run->devices[0];
    bool collective = run->config->op.kind == BENCH_COLLECTIVE;
    const char *const labels[] = {collective ? "out of place" : "measured", "in place",
                                  "at the copy rate"};

    fprintf(file, "<text x=\"70\" y=\"30\" font-size=\"17\" font-weight=\"bold\">%s, %d rank%s %s ",
            run->config->op.name, run->ranks, run->ranks > 1 ? "s" : "",
            bench_gpu_sharers(run, 0) > 1 ? "sharing one" : "on");
    bench_svg_text(file, device->gpu < 0 ? "host memory" : device->info.name);
    fputs("</text>\n", file);
    for (int series = FIRST, x = 70; series <= LIMIT; series++) {
        if (series == IN_PLACE && !collective)
            continue;
        fprintf(file,
                "<path d=\"M%d 54 h28\" %s stroke-width=\"2\"/><text x=\"%d\" y=\"58\">%s</text>\n",
                x, strokes[series], x + 34, labels[series]);
        x += 140;
    }
    fprintf(
        file,
        "<text x=\"%d\" y=\"58\" text-anchor=\"end\" fill=\"#666\">copy rate %.0f GB/s%s</text>\n",
        WIDTH - 30, run->copy_rate / 1e9, run->config->replays ? ", graph replay" : "");
}

void bench_plot(FILE *file, const struct bench_run *run)
{
    bench_svg_begin(file, WIDTH, HEIGHT);
    draw_heading(file, run);
    draw_panel((struct panel){file, run, .time = true, .left = 70});
    draw_panel((struct panel){file, run, .time = false, .left = WIDTH - 30 - PANEL_WIDTH});
    fputs("</svg>\n", file);
}
