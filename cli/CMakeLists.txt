pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(READLINE REQUIRED IMPORTED_TARGET readline)

# The commands, so that tests can link them.
add_library(cli-core STATIC
  common/command.c common/print.c common/setting_flags.c common/source.c common/table.c
  launch/commands.c launch/fanout.c launch/flags.c launch/hosts.c launch/job_file.c
  launch/launcher.c launch/output.c launch/plan.c launch/process_tree.c launch/ranks.c
  launch/root_cause.c launch/slurm.c launch/spawn.c launch/start.c
  job/agent.c job/environment.c job/query.c job/relay.c job/run.c job/status.c job/views.c
  doctor/doctor.c nccl/nccl.c shell/completion.c shell/shell.c validate/validate.c
  job/diagnose.c launch/last_calls.c
  topology/diff.c topology/hosts.c topology/json.c topology/show.c topology/table.c topology/tree.c
  plan/plan.c selftest/selftest.c shell/values.c commands.c)
target_link_libraries(cli-core PUBLIC ctrl-client PkgConfig::JANSSON PRIVATE PkgConfig::READLINE util)

add_subdirectory(bench)

add_executable(gdactl main.c)
target_link_libraries(gdactl PRIVATE cli-core)
