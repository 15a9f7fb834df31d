pkg_check_modules(OPENSSL REQUIRED IMPORTED_TARGET libssl>=1.1.1 libcrypto)

# The CLI and the tests share these with the library, which exports none of them.
add_library(ctrl-job STATIC
  file.c identity.c numbers.c pmix.c settings.c
  dial.c link.c net.c ticket.c
  groups.c keeper.c roster.c service.c
  client.c party.c reach.c report.c)
target_include_directories(ctrl-job PUBLIC ../include)
target_link_libraries(ctrl-job
  PUBLIC ctrl-topology dataplane-os gdactl-dataplane
  PRIVATE PkgConfig::OPENSSL Threads::Threads ${CMAKE_DL_LIBS})

# Only its headers are used here. The library is loaded under a launcher that offers PMIx.
option(GDA_PMIX "Join jobs of mpirun and srun, if PMIx's headers are found" ON)
pkg_check_modules(PMIX QUIET pmix)
if(GDA_PMIX AND PMIX_FOUND)
  target_include_directories(ctrl-job SYSTEM PRIVATE ${PMIX_INCLUDE_DIRS})
  set_source_files_properties(pmix.c PROPERTIES COMPILE_DEFINITIONS GDA_PMIX="${PMIX_LIBDIR}")
endif()

add_library(gdactl-ctrl SHARED join.c placement.c)
target_include_directories(gdactl-ctrl PUBLIC ../include)
target_link_libraries(gdactl-ctrl PUBLIC gdactl-dataplane PRIVATE ctrl-job ctrl-topology)
target_link_options(gdactl-ctrl PRIVATE LINKER:-z,nodelete) # it has threads, and a handler for exit
gda_shared_library(gdactl-ctrl exports.map)
