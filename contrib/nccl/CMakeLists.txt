# It has NVIDIA's file name, so it lives in a folder that the loader never searches unasked.
add_library(gdactl-nccl SHARED
  calls.c cuda.c group.c init.c interfaces.c memory.c queries.c report.c task.c unsupported.c)
target_include_directories(gdactl-nccl PUBLIC include)
target_link_libraries(gdactl-nccl PRIVATE gdactl-ctrl dataplane-base ${CMAKE_DL_LIBS})
gda_shared_library(gdactl-nccl exports.map)
target_link_options(gdactl-nccl PRIVATE LINKER:-z,nodelete) # its threads may outlive a dlclose
set_target_properties(gdactl-nccl PROPERTIES
  OUTPUT_NAME nccl VERSION 2 SOVERSION 2 INSTALL_RPATH $ORIGIN/..
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/gdactl-nccl)

install(TARGETS gdactl-nccl DESTINATION ${CMAKE_INSTALL_LIBDIR}/gdactl-nccl)
install(FILES include/nccl.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/gdactl-nccl)
install(FILES ddp.py DESTINATION ${CMAKE_INSTALL_DOCDIR}/examples)
configure_file(gdactl-nccl.pc.in gdactl-nccl.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/gdactl-nccl.pc DESTINATION ${PKG_CONFIG_DIR})
