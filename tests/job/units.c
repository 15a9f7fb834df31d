/* Numbers, settings and addresses as users type them, and the launcher's and pairs' arithmetic. */
#include <stdlib.h>
#include <string.h>

#include "cli/bench/pairs/survey.h"
#include "cli/launch/root_cause.h"
#include "ctrl/client/settings.h"
#include "tests/support/suite.h"

#define EACH_OF(item, ...)                                                                         \
    for (const char *const *item = (const char *const[]){__VA_ARGS__, NULL}; *(item); (item)++)
#define REFUSED(call, text) CU_ASSERT((call) == GDA_ERR_INVALID && strstr(gda_last_error(), text))

static void counts(void)
{
    uint64_t count = 7;

    EACH_OF (text, "-2", "8foo", "", " 8", "8 ", "+8", "1.5", "0x10", "0", "101",
             "18446744073709551617")
        REFUSED(parse_count("--n", *text, 1, 100, &count), "--n: ");
    CU_ASSERT_EQUAL(count, 7);
    CU_ASSERT(parse_count("n", "100", 1, 100, &count) == GDA_OK && count == 100);
    CU_ASSERT(parse_count("n", "18446744073709551615", 0, UINT64_MAX, &count) == GDA_OK &&
              count == UINT64_MAX);
}

static uint64_t size_of(const char *text)
{
    uint64_t bytes = 0;

    CU_ASSERT_EQUAL(parse_size("size", text, &bytes), GDA_OK);
    return bytes;
}

static void sizes(void)
{
    uint64_t bytes = 7;

    EACH_OF (text, "-2", "8foo", "", "K", "1.5", "1.K", "1.1234567K", "+8", " 8", "1e6", "8 K",
             "1KK")
        REFUSED(parse_size("-b", *text, &bytes), "is not a size");
    /* 2^64 exactly, which would wrap to 0, and others that would wrap to something small. */
    EACH_OF (text, "16777216T", "17179869184G", "17179869185G", "18446744073709551616",
             "18014398509481985K")
        REFUSED(parse_size("-b", *text, &bytes), "too large");
    CU_ASSERT_EQUAL(bytes, 7);
    CU_ASSERT_EQUAL(size_of("0"), 0);
    CU_ASSERT_EQUAL(size_of("64k"), 65536);
    CU_ASSERT_EQUAL(size_of("010.062500K"), 10304);
    CU_ASSERT_EQUAL(size_of("1.5MiB"), 3 << 19);
    CU_ASSERT_EQUAL(size_of("16777215T"), UINT64_C(16777215) << 40);
}

static void durations(void)
{
    uint64_t time = 0;

    EACH_OF (text, "-2", "8foo", "0", "0ms", "s", "1d")
        REFUSED(parse_duration("-T", *text, &time), "is not a time");
    REFUSED(parse_duration("-T", "5124096h", &time), "too long");
    CU_ASSERT(parse_duration("T", "2.5", &time) == GDA_OK && time == 2500000000);
    CU_ASSERT(parse_duration("T", "10m", &time) == GDA_OK && time == 600 * GDA_SECOND);
}

static void options_come_before_variables(void)
{
    gda_job_options options = {.channels = 2};

    setenv("GDA_CHANNELS", "4", 1);
    setenv("GDA_PATH", "tcp,mapped", 1);
    setenv("GDA_LIVENESS", "3s", 1);
    setenv("GDA_BLOCKS", "", 1);
    CU_ASSERT_EQUAL(settings_from_environment(&options), GDA_OK);
    CU_ASSERT(options.channels == 2 && options.blocks == 0 && options.liveness == 3 * GDA_SECOND);
    CU_ASSERT_EQUAL(options.paths, GDA_PATH_TCP | GDA_PATH_MAPPED);
    setenv("GDA_LIVENESS", "10ms", 1);
    REFUSED(settings_from_environment(&options), "GDA_LIVENESS: '10ms' is too short");
    setenv("GDA_PATH", "tcp,", 1);
    REFUSED(settings_from_environment(&options), "GDA_PATH: '' is not a path");
    EACH_OF (name, "GDA_CHANNELS", "GDA_PATH", "GDA_LIVENESS", "GDA_BLOCKS")
        unsetenv(*name);
    CU_ASSERT(settings_know("GDA_KEY_FILE=x") && settings_know("GDA_PATH=x"));
    CU_ASSERT(!settings_know("GDA_PAT=x") && !settings_know("GDA_RANKS=2"));
}

/* Values that all differ, so that a wrong offset in the table shows. */
static void every_setting_reaches_its_field(void)
{
    static const char *const values[][2] = {
        {"memory", "gpu"},       {"path", "tcp"},         {"channels", "3"},
        {"blocks", "5"},         {"timeout", "7s"},       {"nics", "n"},
        {"topology", "t"},       {"liveness", "9s"},      {"team-size", "11"},
        {"interface", "i"},      {"ports", "100-200"},    {"gid", "g"},
        {"traffic-class", "13"}, {"service-level", "14"}, {"doorbell", "kernel"},
        {"trace", "r"},          {"debug", "info"},       {"graph-register", "on"},
        {"mtu", "1500"},         {"pkey", "0x8002"},      {"retry-time", "15s"},
        {"nic-atomics", "off"},  {"gpudirect", "on"},     {"failover", "on"},
        {"peer-access", "off"},  {"queues", "gpu"},       {"reduce-order", "tree"},
        {"reduce-radix", "17"},  {"bootstrap", "tree"},   {"graph-mixing", "off"},
        {"cross-nic", "off"},
    };
    const size_t count = sizeof values / sizeof *values;
    gda_job_options job = {0};
    gda_comm_options comm = {0};

    CU_ASSERT_PTR_NULL(job_settings[count].name);
    for (size_t i = 0; i < count; i++)
        CU_ASSERT_EQUAL(setting_parse(setting_find(values[i][0]), "", values[i][1], &job), GDA_OK);
    settings_from_defaults(&job);
    gda_job_options *copy = settings_duplicate(&job);
    if (!copy)
        abort();
    settings_to_comm_options(copy, &comm);
    CU_ASSERT(comm.reduce_order == GDA_REDUCE_ORDER_TREE && comm.reduce_radix == 17);
    CU_ASSERT(copy->gid != job.gid && copy->topology != job.topology);
    CU_ASSERT(strcmp(copy->nics, "n") == 0 && strcmp(copy->topology, "t") == 0);
    CU_ASSERT(strcmp(comm.interface, "i") == 0 && strcmp(comm.gid, "g") == 0);
    CU_ASSERT(comm.memory == GDA_MEMORY_GPU && comm.doorbell == GDA_DOORBELL_KERNEL);
    CU_ASSERT(comm.paths == GDA_PATH_TCP && comm.channels == 3 && comm.blocks == 5);
    CU_ASSERT(comm.timeout == 7 * GDA_SECOND && copy->liveness == 9 * GDA_SECOND);
    CU_ASSERT(comm.team_size == 11 && comm.first_port == 100 && comm.last_port == 200);
    CU_ASSERT(comm.traffic_class == 13 && comm.service_level == 14);
    CU_ASSERT(strcmp(copy->trace, "r") == 0 && copy->debug == GDA_DEBUG_INFO);
    CU_ASSERT(comm.graph_register == GDA_GRAPH_REGISTER_ON && comm.graph_mixing == GDA_SWITCH_OFF);
    CU_ASSERT(comm.mtu == 1500 && comm.pkey == 0x8002 && comm.retry_time == 15 * GDA_SECOND);
    CU_ASSERT(comm.nic_atomics == GDA_SWITCH_OFF && comm.gpudirect == GDA_SWITCH_ON);
    CU_ASSERT(comm.failover == GDA_SWITCH_ON && comm.cross_nic == GDA_SWITCH_OFF);
    CU_ASSERT_EQUAL(setting_parse(setting_find("pkey"), "", "8002", &job), GDA_ERR_INVALID);
    CU_ASSERT(comm.peer_access == GDA_PEER_ACCESS_OFF && comm.queues == GDA_MEMORY_GPU);
    CU_ASSERT(!comm.struct_size && !comm.nics);
    free(copy);
}

static void defaults_agree_with_the_layers_below(void)
{
    gda_job_options job = {0};

    settings_from_defaults(&job);
    CU_ASSERT(job.timeout == GDA_DEFAULT_DEADLINE && job.liveness == DEFAULT_LIVENESS);
    CU_ASSERT(job.paths == GDA_PATH_COPY - 1 && !job.channels);
    CU_ASSERT(!job.memory && !job.blocks && !job.doorbell);
}

static void addresses(void)
{
    struct address address;
    char spelt[ADDRESS_TEXT];

    EACH_OF (text, "", "n1", ":80", "n1:", "n1:0", "n1:65536", "n1:8x", "::1:80", "[::1", "[::1]80",
             "/tmp/socket", "n 1:80")
        REFUSED(address_parse("GDA_ADDRESS", *text, PORT_REQUIRED, &address), "is not an address");
    EACH_OF (text, "127.3.2.1:1", "localhost:65535", "[::1]:80") {
        CU_ASSERT_EQUAL(address_parse("", *text, PORT_REQUIRED, &address), GDA_OK);
        CU_ASSERT(address_is_loopback(&address));
        CU_ASSERT_STRING_EQUAL(address_text(&address, spelt), *text);
    }
    EACH_OF (text, "0.0.0.0", "[::]", "128.0.0.1", "127.example", "localhost.example")
        CU_ASSERT(address_parse("", *text, PORT_OPTIONAL, &address) == GDA_OK &&
                  !address_is_loopback(&address));
}

static void every_pair_occurs_once(void)
{
    for (int width = 2; width <= 33; width++) {
        for (int position = 0; position < width; position++) {
            int rounds_together[34] = {0};
            for (int round = 0; round < width - 1 + width % 2; round++) {
                int other = pairs_partner(width, round, position);
                CU_ASSERT_EQUAL(pairs_partner(width, round, other), position);
                rounds_together[other]++;
            }
            for (int other = 0; other < width; other++)
                CU_ASSERT_EQUAL(rounds_together[other], other != position);
        }
    }
}

static void the_cause_does_not_depend_on_the_order_of_reports(void)
{
    struct root_cause late = {0}, crashed = {0}, vanished = {0}, timed_out = {0}, forgotten = {0};

    root_cause_exit(&late, 0, RANK_FAILED, "0 exited");
    root_cause_hint(&late, 2, "2 is gone");
    root_cause_exit(&late, 2, RANK_KILLED, "2 was killed");
    root_cause_exit(&late, 1, RANK_KILLED, "1 was killed");
    CU_ASSERT_STRING_EQUAL(late.cause, "2 was killed");

    root_cause_hint(&crashed, 2, "2 is gone");
    CU_ASSERT_FALSE(crashed.failed);
    root_cause_exit(&crashed, 0, RANK_FAILED, "0 exited");
    root_cause_exit(&crashed, 2, RANK_FAILED, "2 crashed");
    root_cause_fail(&crashed, "interrupted");
    CU_ASSERT_STRING_EQUAL(crashed.cause, "2 crashed");

    root_cause_hint(&vanished, 2, "2 is gone");
    root_cause_exit(&vanished, 0, RANK_FAILED, "0 exited");
    CU_ASSERT(vanished.failed && strcmp(vanished.cause, "2 is gone; then 0 exited") == 0);

    root_cause_hint(&forgotten, -1, "a harmless abort");
    forgotten.hinted_at -= 60 * GDA_SECOND;
    root_cause_death(&forgotten, 2, "2 died");
    CU_ASSERT(forgotten.failed && strcmp(forgotten.cause, "2 died") == 0);

    root_cause_hint(&timed_out, -1, "3 never came");
    root_cause_exit(&timed_out, 0, RANK_FAILED, "0 exited");
    root_cause_exit(&timed_out, 1, RANK_FAILED, "1 exited");
    CU_ASSERT_STRING_EQUAL(timed_out.cause, "3 never came; then 0 exited");
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(counts),
        TEST(sizes),
        TEST(durations),
        TEST(options_come_before_variables),
        TEST(every_setting_reaches_its_field),
        TEST(defaults_agree_with_the_layers_below),
        TEST(addresses),
        TEST(every_pair_occurs_once),
        TEST(the_cause_does_not_depend_on_the_order_of_reports),
    };
    return SUITE_RUN(argc, argv, tests);
}
