pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(READLINE REQUIRED IMPORTED_TARGET readline)

# All but main(), so that tests can link it.
add_library(cli-core STATIC
  common/command.c common/json.c common/print.c common/source.c common/table.c
  doctor/doctor.c validate/validate.c
  topology/diff.c topology/json.c topology/show.c topology/table.c topology/tree.c
  commands.c completion.c help.c parse.c shell.c)
target_link_libraries(cli-core PUBLIC ctrl-topology PkgConfig::JANSSON PRIVATE PkgConfig::READLINE)

if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/launch/CMakeLists.txt) # TRANSITIONAL
  add_subdirectory(launch)
endif()
add_subdirectory(bench)
add_subdirectory(job)

add_executable(gdactl main.c)
target_link_libraries(gdactl PRIVATE cli-core)
