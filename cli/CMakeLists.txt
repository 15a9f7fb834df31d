pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(READLINE REQUIRED IMPORTED_TARGET readline)

# The commands, so that tests can link them.
add_library(cli-core STATIC
  common/command.c common/print.c common/source.c common/table.c
  doctor/doctor.c shell/completion.c shell/shell.c validate/validate.c
  topology/diff.c topology/hosts.c topology/json.c topology/show.c topology/table.c topology/tree.c
  commands.c)
target_link_libraries(cli-core PUBLIC ctrl-topology dataplane-base PkgConfig::JANSSON PRIVATE PkgConfig::READLINE)

add_subdirectory(launch)
add_subdirectory(bench)
add_subdirectory(job)

add_executable(gdactl main.c)
target_link_libraries(gdactl PRIVATE cli-core)
