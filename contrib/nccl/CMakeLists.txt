add_library(nccl-objects OBJECT
  calls.c conf.c ctrl.c derive.c fuse.c gpu.c group.c init.c interfaces.c leave.c memory.c
  queries.c report.c settings.c task.c transfers.c unsupported.c)
target_include_directories(nccl-objects PUBLIC include ${PROJECT_SOURCE_DIR}/ctrl/include)
target_compile_definitions(nccl-objects
  PRIVATE CTRL_LIBRARY="$<TARGET_SONAME_FILE_NAME:gdactl-ctrl>")
target_link_libraries(nccl-objects
  PUBLIC ctrl-files dataplane-base gdactl-dataplane ${CMAKE_DL_LIBS})

# It has its vendor's file name, so it lives in a folder that the loader never searches unasked.
# Each call that the files in ARGN name also gets its profiling name, such as pncclSend.
function(add_nccl_library name version)
  set(target gdactl-${name})
  add_library(${target} SHARED)
  target_include_directories(${target} PUBLIC include)
  target_link_libraries(${target} PRIVATE nccl-objects)
  add_dependencies(${target} gdactl-ctrl)
  gda_shared_library(${target} exports.map)
  # Its threads may outlive a dlclose. Preloading it must load no library but the dataplane.
  target_link_options(${target} PRIVATE LINKER:-z,nodelete LINKER:--as-needed)
  foreach(file ${ARGN})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
    file(READ ${file} text)
    string(REGEX MATCHALL "\n(ncclResult_t |const char \\*|void |REFUSE[A-Z_]*\\()nccl[A-Za-z0-9]+"
      calls "${text}")
    list(TRANSFORM calls REPLACE ".*[ *(](nccl.*)" "LINKER:--defsym=p\\1=\\1")
    target_link_options(${target} PRIVATE ${calls})
  endforeach()
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${name} VERSION ${version} SOVERSION ${version} INSTALL_RPATH $ORIGIN/..
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/gdactl-nccl)
  install(TARGETS ${target} DESTINATION ${CMAKE_INSTALL_LIBDIR}/gdactl-nccl)
endfunction()

add_nccl_library(nccl 2 include/nccl.h unsupported.c)
add_nccl_library(rccl 1 include/nccl.h unsupported.c include/rccl/rccl.h rccl.c)
target_sources(gdactl-rccl PRIVATE rccl.c)

install(DIRECTORY include/ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/gdactl-nccl)
install(FILES ddp.py gpt2.py DESTINATION ${CMAKE_INSTALL_DOCDIR}/examples)
configure_file(gdactl-nccl.pc.in gdactl-nccl.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/gdactl-nccl.pc DESTINATION ${PKG_CONFIG_DIR})
