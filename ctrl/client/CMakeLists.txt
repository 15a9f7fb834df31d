# The CLI and the tests share these with the library, which exports none of them.
add_library(ctrl-client STATIC
  bootstrap.c client.c debug.c directory.c failover.c groups.c identity.c independent.c numbers.c
  observe.c pmix.c rendezvous.c report.c runs.c settings.c thread.c trace.c
  tree.c tree_calls.c tree_links.c)
target_link_libraries(ctrl-client PUBLIC ctrl-server ctrl-topology PRIVATE ${CMAKE_DL_LIBS})

# Only its headers are used here. The library is loaded under a launcher that offers PMIx.
option(GDA_PMIX "Join jobs of mpirun and srun, if PMIx's headers are found" ON)
pkg_check_modules(PMIX QUIET pmix)
if(GDA_PMIX AND PMIX_FOUND)
  target_include_directories(ctrl-client SYSTEM PRIVATE ${PMIX_INCLUDE_DIRS})
  set_source_files_properties(pmix.c PROPERTIES COMPILE_DEFINITIONS GDA_PMIX="${PMIX_LIBDIR}")
endif()

add_library(gdactl-ctrl SHARED join.c)
target_include_directories(gdactl-ctrl PUBLIC ../include)
target_link_libraries(gdactl-ctrl PUBLIC gdactl-dataplane PRIVATE ctrl-client)
target_link_options(gdactl-ctrl PRIVATE LINKER:-z,nodelete) # it has threads, and a handler for exit
gda_shared_library(gdactl-ctrl exports.map)

# The archives follow their users, and precede the shared libraries that they make needless.
include(${PROJECT_SOURCE_DIR}/contrib/cmake/Archives.cmake)
target_link_libraries(gdactl-ctrl
  PRIVATE ctrl-server ctrl-topology ctrl-protocol ctrl-files ${GDA_CARRIED})
target_link_options(gdactl-ctrl PRIVATE LINKER:--as-needed)
