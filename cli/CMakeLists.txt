pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(READLINE REQUIRED IMPORTED_TARGET readline)

# All but main(), so that tests can link it.
add_library(cli-core STATIC
  commands.c completion.c help.c json.c parse.c print.c shell.c
  doctor.c validate.c
  topology/diff.c topology/json.c topology/show.c topology/source.c topology/table.c topology/tree.c)
target_link_libraries(cli-core PUBLIC ctrl-topology PkgConfig::JANSSON PRIVATE PkgConfig::READLINE)

add_subdirectory(bench)
add_subdirectory(job)

add_executable(gdactl main.c)
target_link_libraries(gdactl PRIVATE cli-core)
